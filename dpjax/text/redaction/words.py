"""What English words are: ordinary ones, roles, kinds of bodies and places, and medical terms."""

import functools
import re
from collections.abc import Mapping


def _listed(words: str) -> frozenset[str]:
    return frozenset(words.split())


SMALL_WORDS = _listed("""a about after all also an and any are as at be because been before being
but by can could did do does each for from had has have he her here him his how i if in into is it
its just me must my no nor not now of on only or our out please shall she should so still such than
that the their them then there these they this those to under until up upon us was we were what
when where which who whom why with without would yes you your
although despite hello hey hi however meanwhile ok okay thanks yeah""")

TITLES = _listed("""capt col dame dr fr hon lady lord madam miss mr mrs ms mx prof professor rev
sgt sir""")

# People by their part in a matter, and what contracts and notes write with a capital.
ROLES = TITLES | _listed("""accountant administrator admin adviser advisor affiliate affiliates
agent agreement all analyst annex appendix applicant article assignee assignor assistant attorney
auditor author beneficiary borrower broker buyer captain cardholder carrier ceo cfo chair chairman
chief claimant clause client colleague colleagues confidential consultant contract contractor
controller coo coordinator counsel creditor cto customer data date debtor defendant deliverables
director directors discloser distributor doctor dob donor employee employees employer engineer
everyone executive executor exhibit fee fees goods gp guarantor guest host hr information insured
insurer investor judge landlord lawyer lease lender lessee lessor licensee licensor manager member
nurse officer operator owner parties partner party patient payee payer period pharmacist physician
plaintiff premises president processor product products property provider purchaser recipient
registrar representative resident respondent schedule secretary section seller services shareholder
sirs software solicitor sponsor subcontractor subscriber supervisor supplier surgeon team tenant
term territory therapist treasurer trustee user vendor witness
engineering finance head human legal marketing operations resources rights sales vice""")

# These stay in a name's stand-in, and tell the reader what sort of thing it is.
GENERIC = _listed("""academy act agency airport and association at authority avenue bank bay board
bridge castle cathedral center centre church city clinic co college commission committee company
corp corporation council county court department district east eastern empire for foundation fund
gmbh government group holdings hospital hotel house in inc institute island islands lake lane
library limited llc llp ltd ministry mount mountains museum north northern ocean of office operation
park partners plc project province republic river road school sea society south southern station
street surgery the treaty trust unit university valley war ward west western""")

# Labels and currencies, which the tagger takes for bodies or joins to the name before them.
LABELS = _listed("abn chf dob eur fax gbp iban iu majeure mrn passport ssn tel usd vat")

PARTICLES = _listed("al bin da de del della den der di dos du el la le van von")

_MEDICAL = _listed("""abilify adderall adrenaline advair advil aleve allopurinol ambien amiodarone
aricept aspirin ativan augmentin baclofen benadryl biktarvy botox brilinta bupropion calpol
carbamazepine celebrex cialis cipro clexane clozapine codeine concerta coumadin crestor cymbalta
depakote descovy diclofenac digoxin diltiazem dupixent effexor eliquis enbrel entresto epipen
farxiga fentanyl flagyl flomax flonase forxiga gaviscon glucophage haloperidol heparin herceptin
humalog humira imodium insulin januvia jardiance keflex keppra keytruda klonopin lactulose lamictal
lamotrigine lantus lasix levetiracetam lexapro lipitor lithium lovenox lyrica melatonin methadone
methotrexate morphine motrin mounjaro naloxone naproxen narcan neurontin nexium nitrofurantoin
nitroglycerin norvasc novorapid nurofen oxycontin ozempic paracetamol acetaminophen paxil
paxlovid percocet plavix pradaxa prilosec prozac remicade risperdal risperidone ritalin
seretide seroquel sertraline singulair spiriva spironolactone suboxone symbicort synthroid tamiflu
tamoxifen tramadol trazodone trimethoprim trulicity truvada tylenol valium valproate venlafaxine
ventolin verapamil viagra vicodin vitamin voltaren vyvanse warfarin wegovy wellbutrin xanax xarelto
zantac zithromax zocor zofran zoloft zolpidem zopiclone zyprexa zyrtec
anaemia anemia angina asthma cancer carcinoma chlamydia cholera covid dementia dengue diabetes ebola
eczema epilepsy glaucoma gout herpes hypertension influenza lupus lymphoma malaria measles melanoma
migraine myeloma pneumonia psoriasis sarcoma schizophrenia sepsis syphilis
aureus coli difficile pylori staphylococcus streptococcus
acid folic
creatinine ferritin haemoglobin hemoglobin potassium sodium troponin egfr hb hba1c spo2 vasc""")
_MEDICAL_CAPITALS = _listed("""ACE ADHD AF AIDS AKI ALS ALT AST BID BMI BNP BP CABG CAD CBC CHF CKD
COPD CPAP CPR CRP CT CVA CXR DKA DM DNA DNR DVT ECG ED EEG EKG ENT ER ESR FBC GCS GERD GI HDL HIV
HPI HPV HTN IBD IBS ICU INR IV LAD LDL LFT MI MRI MRSA MS NKDA NSAID NSTEMI NYHA OCD PCI PCOS PCR
PE PMH PO PRN PSA PTSD RNA RSV SARS SSRI STEMI TB TIA TID TSH UTI WBC""")
# The stems that the World Health Organization gives to families of drugs.
_DRUG = re.compile(
    r"\w{2,}(?:afil|apine|azepam|azolam|azole|azosin|bicin|buterol|butamol|caine|cillin|codone"
    r"|coxib|cycline|dipine|dronate|floxacin|formin|gliflozin|gliptin|glutide|grel|grelor|lukast"
    r"|[iu]mab|micin|mycin|olol|ilol|opram|oxetine|parin|pentin|abalin|platin|[aio]pril"
    r"|profen|[ht]asone|icasone|isolone|nisone|tisone|sartan|semide|setron|statin|sulosin"
    r"|taxel|thiazide"
    r"|thyroxine|tidine|tinib|triptan|triptyline|(?:[cn]a|gra|clo|fo|mi)vir|xaban|azide|limod)"
    r"|ce(?:f|ph)[a-z]{4,}[en]e?"
)
# Names end like these too, so the word must be in the dictionary or in lower case.
_CONDITION = re.compile(
    r"\w{3,}(?:itis|osis|a?emia|algia|opathy|cardia|pno?ea|openia|plegia|ology)"
)
_PROCEDURE_OR_SPECIALITY = re.compile(
    r"\w*(?:ectomy|otomy|oscopy|plasty|oidism|ologist|iatrist|iatrics?|iatry"
    r"|(?:nephr|a?emat|rheumat|onc|ur|dermat|crin|enter|pulmon|gyna?ec)ology)"
)
# Diseases that are written as a name with 's.
EPONYMS = _listed("""addison alzheimer asperger barrett bell burkitt crohn cushing down dupuytren
graves hashimoto hodgkin huntington kaposi marfan meniere ménière paget parkinson raynaud sjogren
sjögren tourette wilson""")


@functools.cache
def _counts() -> Mapping[str, int]:
    """Return how often each of 160,000 English words is used. Some names are among them."""
    from spellchecker import SpellChecker

    return SpellChecker().word_frequency.dictionary


def in_dictionary(word: str) -> bool:
    """Return whether English has the word, however rare."""
    return word.lower() in _counts()


def is_frequent(word: str) -> bool:
    """Return whether the word is among the commonest eighth or so of the dictionary."""
    return _counts().get(word.lower(), 0) >= 1000


def is_medical(word: str) -> bool:
    """Return whether the word is a drug, a disease, a test or a speciality, by itself."""
    lower = word.lower()
    if lower in _MEDICAL or word in _MEDICAL_CAPITALS:
        return True
    if _DRUG.fullmatch(lower) or _PROCEDURE_OR_SPECIALITY.fullmatch(lower):
        return len(lower) > 7
    return bool(_CONDITION.fullmatch(lower)) and (word.islower() or in_dictionary(word))
