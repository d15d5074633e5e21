"""A document is read whole, as a person sees it, and what is left out is named."""

import io
from email.message import EmailMessage
from pathlib import Path

import docx
import matplotlib
import pypdf
import pytest
from docx.enum.style import WD_STYLE_TYPE
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from docx.shared import RGBColor
from matplotlib.figure import Figure
from PIL import Image
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas

from dpjax import InputError
from dpjax.io.documents import read_text

CASES = Path(__file__).parent / "cases/documents"
CLAUSES = "1. The tenant pays the rent.\n2. The landlord repairs the roof.\n3. Either side"
WHITE = RGBColor(255, 255, 255)
PICTURE = Image.effect_mandelbrot((60, 80), (-2, -1, 1, 1), 20)


@pytest.fixture
def read(tmp_path):
    def run(content, name="file"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_text(tmp_path / name)

    return run


@pytest.mark.parametrize(
    ("name", "words"),
    {
        "text.pdf": "The code is 4711",
        "text.docx": "Signed by Zoë Müller",
        "ligature.pdf": "Clifford Griffiths and Sofia Duffy",
        "pdf_form.pdf": "Name of applicant: Odile Varga\nMonthly rent: 940 euros",
        "letter.pdf": "allergic to Penicillin",
        "docx_notes.docx": "refundable.[1]\n1. Except for a cleaning fee of 180 euros.",
        "letter.docx": "Swindon SN3 6BB. Tel 01793 604020\nDr Fiona Achterberg",
        "docx_dropped.docx": f"The daily dose is 15×w milligrams.\n{CLAUSES}",
        "docx_glued.docx": "10³ litres.\nFloor 4\n12 desks",
        "soft_hyphen.html": "Hen\xadrietta Aber\xadcrombie",
        "letter.eml": "MRN: RN3-0048213",
    }.items(),
)
def test_documents_are_read_whole(told, name, words):
    assert words in read_text(CASES / name)
    assert not told()


@pytest.mark.parametrize(
    ("name", "words"), [("text.rtf", "is RTF"), ("../table.xlsx", "office file")]
)
def test_other_formats_are_refused_by_name(name, words):
    with pytest.raises(InputError, match=words):
        read_text(CASES / name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("text", ["x;µg;€\n1,5;2;3\n1", "ÀÉÎ,1\nÕÜ,2\n", "a,b\n+1-2,+AB-\n"])
def test_unicode_is_never_taken_for_another_encoding(read, told, text, encoding):
    assert read(text.encode(encoding)) == text
    assert not told()


def test_plain_english_is_read_without_a_warning(read, told):
    assert read("The rent is due on the first day of the month.").endswith("month.")
    assert not told()


def test_a_page_may_declare_an_older_encoding(read):
    assert read('<html><meta charset="iso-8859-1">£5 Zoë’s'.encode("cp1252")) == "£5 Zoë’s"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Dear Mr Müller,\nthe rent of £940 is due on 1 May. Don’t be late – thanks.", "cp1252"),
        ("Pan Dvořák bydlí v Brně a příští týden přijde kvůli léčbě.", "cp1250"),
        ("Иван Петров живёт в Москве и работает врачом.", "cp1251"),
        ("山田太郎さんは東京に住んでいます。", "shift_jis"),
    ],
)
def test_prose_in_an_older_encoding(read, told, text, encoding):
    assert read(text.encode(encoding)) == text
    assert "is not UTF-8" in told()


def test_an_encoding_that_would_be_a_guess_is_refused(read):
    with pytest.raises(InputError, match="line 2 is not UTF-8 text; save it as UTF-8"):
        read("x\n5;µg;€".encode("cp1252"))


def run(text, properties=""):
    return f'<w:r><w:rPr>{properties}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def word_file(*paragraphs, document=None):
    document = document or docx.Document()
    for xml in paragraphs:
        declared = f'{nsdecls("w", "m")} xmlns:v="urn:schemas-microsoft-com:vml"'
        document.element.body.insert(-1, parse_xml(f"<w:p {declared}>{xml}</w:p>"))
    document.save(buffer := io.BytesIO())
    return buffer.getvalue()


def test_word_leaves_out_what_it_hides(read, told):
    assert read_text(CASES / "hidden_text.docx") == "We offer 40,000 euros."
    document = docx.Document()
    document.styles.add_style("Secret", WD_STYLE_TYPE.CHARACTER).font.hidden = True
    document.styles.add_style("Heir", WD_STYLE_TYPE.CHARACTER).base_style = document.styles[
        "Secret"
    ]
    document.sections[0].first_page_header.paragraphs[0].text = "unused"
    document.sections[0].footer.paragraphs[0].text = "Foot"
    heir = '<w:rStyle w:val="Heir"/>'
    runs = [
        run("a", heir),
        run("Shown", f'{heir}<w:vanish w:val="0"/>'),
        run("b", '<w:color w:val="FFFFFF"/>'),
        "<w:del><w:r><w:delText>c</w:delText></w:r></w:del>",
        f"<w:moveFrom>{run('d')}</w:moveFrom><w:ins>{run(' too')}</w:ins>",
    ]
    assert read(word_file("".join(runs), document=document)) == "Shown too\nFoot"
    assert "hidden text (2 times)" in told()


def test_word_leaves_out_white_and_tiny_text_wherever_it_is(read):
    document = docx.Document()
    document.styles.add_style("Pale", WD_STYLE_TYPE.CHARACTER).font.color.rgb = WHITE
    plain, shaded = document.add_table(1, 2).row_cells(0)
    shade = parse_xml(f'<w:shd {nsdecls("w")} w:val="clear" w:fill="000080"/>')
    shaded._tc.get_or_add_tcPr().append(shade)
    styled = document.add_table(1, 1, "Colorful Grid Accent 1").cell(0, 0)
    for cell, text in [(plain, "x"), (shaded, "A"), (styled, "B")]:
        cell.paragraphs[0].add_run(text).font.color.rgb = WHITE
    white = run("x", '<w:color w:val="fefefe"/>')
    runs = [
        run("x", '<w:rStyle w:val="Pale"/>'),
        run("x", '<w:sz w:val="2"/>'),
        f"<w:hyperlink>{white}</w:hyperlink><w:ins>{white}</w:ins>",
        run("10") + run("3", '<w:position w:val="8"/>') + run(" ") + run("900", "<w:dstrike/>"),
    ]
    assert read(word_file("".join(runs), document=document)) == "A\nB\n10³ ~~900~~"


def test_words_symbols_equations_boxes_and_tables(read, told):
    document = docx.Document()
    for number, cell in enumerate(document.add_table(1, 3).row_cells(0)):
        cell.text = ["4", "", "<b>12"][number]
    PICTURE.save(picture := io.BytesIO(), "png")
    document.add_comment(document.add_picture(picture) and document.paragraphs[-1].runs, "secret")
    one, two = (f"<m:r><m:t>{digit}</m:t></m:r>" for digit in "12")
    box = f"<w:txbxContent><w:p>{run('Box')}</w:p></w:txbxContent>"
    content = word_file(
        '<w:r><w:t>5</w:t><w:sym w:font="Symbol" w:char="F06D"/><w:t>g</w:t></w:r>',
        run("m", '<w:rFonts w:ascii="Symbol"/>') + run("2", '<w:vertAlign w:val="subscript"/>'),
        f"<m:oMath><m:f><m:num>{one}</m:num><m:den>{two}</m:den></m:f></m:oMath>",
        '<w:r><w:t>4</w:t><w:br w:type="page"/><w:t>12</w:t><w:object/></w:r>',
        f"<w:r><w:pict><v:shape><v:textbox>{box}</v:textbox></v:shape></w:pict></w:r>",
        f'<w:fldSimple w:instr="DATE">{run("Today")}</w:fldSimple>',
        document=document,
    )
    lines = ["4\t\t<b>12", "5μg", "μ₂", "(1/2)", "4", "12", "Box", "Today"]
    assert read(content).splitlines() == lines
    assert "not read: an embedded object; a picture; a comment" in told()


def test_words_clause_numbers(read):
    """The labels are those that LibreOffice prints for the same list."""
    document, kinds = docx.Document(), ["decimal", "decimal", "lowerLetter", "lowerRoman"]
    levels = "".join(
        f'<w:lvl w:ilvl="{depth}"><w:start w:val="{1 if depth else 4}"/>'
        f'<w:numFmt w:val="{kinds[depth]}"/><w:lvlText w:val="{pattern}"/></w:lvl>'
        for depth, pattern in enumerate(["Article %1", "%1.%2", "(%3)", "(%4)"])
    )
    for xml in (
        f'<w:abstractNum {nsdecls("w")} w:abstractNumId="90">{levels}</w:abstractNum>',
        f'<w:num {nsdecls("w")} w:numId="90"><w:abstractNumId w:val="90"/></w:num>',
    ):
        document.part.numbering_part.element.append(parse_xml(xml))
    item = '<w:pPr><w:numPr><w:ilvl w:val="{}"/><w:numId w:val="90"/></w:numPr></w:pPr>' + run("x")
    text = read(word_file(*map(item.format, [0, 1, 1, 2, 2, 3, 1, 0, 1]), document=document))
    labels = ["Article 4", "4.1", "4.2", "(a)", "(b)", "(i)", "4.3", "Article 5", "5.1"]
    assert text.splitlines() == [f"{label} x" for label in labels]


def test_a_pdf_gives_only_what_shows(read, told):
    page = Canvas(buffer := io.BytesIO())
    page.drawString(50, 700, "I, Ann - shown. covered")
    page.rect(50 + page.stringWidth("I, Ann - shown. ") - 1, 695, 60, 16, fill=1)
    page.drawString(-500, 600, "outside")
    page.rect(40, 540, 200, 30, fill=1)
    page.setFillGray(1)
    page.drawString(50, 550, "White on black")
    page.drawString(50, 500, "white")
    page.line(50, 503, 90, 503)
    page.drawString(50, 450, "beneath")
    page.setFillGray(0)
    page.drawString(50, 450, "Above it")
    page.rect(50, 350, 60, 8, fill=1)
    page.drawString(50, 350, "BLACKED")
    page.setFontSize(0.5)
    page.drawString(50, 400, "tiny")
    page.setFontSize(12)
    page.drawString(50, 300, "unpainted", mode=3)
    page.save()
    assert " ".join(read(buffer.getvalue()).split()) == "I, Ann - shown. White on black Above it"
    assert "hidden text on page 1" in told()


def test_a_pdfs_scans_and_attachments_are_named(read, told):
    page = Canvas(buffer := io.BytesIO())
    for recognised in ("", "Read by OCR. " * 20):
        page.drawImage(ImageReader(PICTURE), 0, 0, 595, 842)
        page.drawString(50, 700, recognised, mode=3)
        page.showPage()
    page.save()
    writer = pypdf.PdfWriter(clone_from=buffer)
    writer.add_attachment("terms.txt", b"secret")
    writer.write(both := io.BytesIO())
    assert read(both.getvalue()).strip().startswith("Read by OCR.")
    assert "the attachment 'terms.txt'; page 1, which is a scan" in told()
    writer.remove_page(1)
    writer.write(scan := io.BytesIO())
    with pytest.raises(InputError, match=r"has no text.*page 1, which is a scan and needs OCR"):
        read(scan.getvalue())


def test_a_pdfs_fields_and_powers(read):
    page = Canvas(buffer := io.BytesIO())
    text = page.beginText(50, 750)
    for part, size, rise in [("10", 12, 0), ("3", 7, 4), (" litres", 12, 0)]:
        text.setFont("Helvetica", size)
        text.setRise(rise)
        text.textOut(part)
    page.drawText(text)
    page.drawString(50, 700, "Ward:")
    form, wards = page.acroForm, [("North", "n"), ("South", "s")]
    form.choice(name="w", value="s", options=wards, x=100, y=695, height=18)
    form.checkbox(name="smoker", checked=True, x=50, y=600)
    form.checkbox(name="driver", x=50, y=560)
    form.textfield(name="note", value="secret", annotationFlags="hidden", x=50, y=500)
    page.save()
    assert read(buffer.getvalue()) == "10³ litres\nWard: South\nsmoker: ☒\ndriver: ☐"


def test_a_pdfs_addresses_and_compounds_keep_their_hyphens(read):
    page = Canvas(buffer := io.BytesIO())
    for number, line in enumerate(["Write to ann@north-", "west.example, co-", "op or co-op."]):
        page.drawString(50, 700 - 14 * number, line)
    page.save()
    assert read(buffer.getvalue()) == "Write to ann@north-west.example, co-op or co-op."


def test_a_pdf_with_its_fonts_own_superscripts():
    assert read_text(CASES / "powers.pdf") == "10³ mg, 10⁻⁶ g, 10^(2.5) and 4-12"


def test_a_pdfs_words_are_joined_at_accents_and_line_ends(tmp_path):
    lines = ["J¨urgen and Ir`ene Mart´ınez met To-", "bias, staff HR-", "4471, at Ann´s `inn'."]
    figure = Figure()
    for number, line in enumerate(lines):
        figure.text(0.1, 0.9 - number / 10, line)
    with matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(tmp_path / "memo.pdf")
    assert read_text(tmp_path / "memo.pdf").strip() == (
        "Jürgen and Irène Martínez met Tobias, staff HR-4471, at Ann´s `inn'."
    )


def test_a_page_of_unclosed_blocks_is_read_to_its_end(read):
    lines = [f"Paragraph number {number} here." for number in range(3000)]
    assert read("<html><body>" + "".join(f"<div>{x}\n" for x in lines)).splitlines() == lines


@pytest.mark.parametrize(
    "hidden",
    [
        "<p hidden>x</p>",
        '<p style="DISPLAY : none !important"><b>x</b></p>',
        '<p class="tab">x</p>',
        '<p style="visibility: hidden">x</p>',
        '<p style="font-size: 0">x</p>',
        '<p style="opacity: 0">x</p>',
        '<p style="color: #FFF">x</p>',
        '<p style="color: snow; background: none">x</p>',
        '<p style="color: rgba(0, 0, 0, 0)">x</p>',
        "<style>:root {--pale: #fefefe} i {color: var(--pale)}</style><i>x</i>",
        '<div style="background: rgb(0, 0, 0)"><p style="color: black">x</div>',
        '<p style="background: #000">x</p>',
        '<p style="color: windowtext; background: black">x</p>',
        '<p style="background: currentColor">x</p>',
        '<p style="color: rgb(255 255 255)">x</p>',
        "<font color=ffffff>x</font>",
        '<p style="height: 0; overflow-y: hidden">x</p>',
        '<p style="font: 0/0 a">x</p>',
        '<p style="transform: scale(0)">x</p>',
        '<p style="position: absolute; clip: rect(0, 0, 0, 0)">x</p>',
        '<p style="max-height: 0; overflow: hidden">x</p>',
        '<p style="position: absolute; left: -9999px">x</p>',
        "<script>x</script><!-- x --><template>x</template><input type=hidden value=x>",
    ],
)
def test_a_page_gives_only_what_shows(read, hidden):
    style = "<title>x</title><style>p.tab.open {display: block} .tab {display: none}</style>"
    shown = (
        '<p class="tab open">A<div style="font-size: 0"><p style="font-size: 9pt">B</div>'
        '<table bgcolor="navy"><td style="color: white; nonsense">C</table>'
    )
    assert read(f"<!DOCTYPE html>{style}{hidden}{shown}") == "A\nB\nC"


def test_a_pages_layout(read, told):
    page = (
        "<p>Zo&euml;\n <b>M</b>üller<br>10<sup>3</sup> on the 1<sup>st</sup><iframe src=a></iframe>"
        "<ol start=3 type=i><li>a<li><p>b</ol><table><tr><td>4<td>12<tr><td>5<td>6</table>"
        "<pre>c  d\ne</pre>Rent:<input value=940><select><option>$<option selected>€</select>"
    )
    lines = ["Zoë Müller", "10³ on the 1st", "iii. a", "iv. b", "4\t12", "5\t6", "c  d", "e"]
    assert read(page, "page.html").splitlines() == [*lines, "Rent: 940  €"]
    assert "not read: a frame" in told()


@pytest.mark.parametrize(
    ("page", "text"),
    {
        "<table><tr><td>4<td>12<tr><td><td>7</table>": "4\t12\n\t7",
        "<math><mfrac><mn>1</mn><mn>2</mn></mfrac><msup><mi>x</mi><mn>2</mn></msup>": "(1/2)x²",
        '10<span style="vertical-align: super">3</span>': "10³",
        '<span style="text-decoration: line-through">900</span>': "~~900~~",
        '<div style="display: flex"><b>4</b><b>12</b></div>': "4  12",
        '<ol reversed style="list-style-type: lower-alpha"><li>x<li>y</ol>': "b. x\na. y",
    }.items(),
)
def test_numbers_that_a_page_sets_apart_stay_apart(read, page, text):
    assert read(page, "page.html") == text


def test_a_long_page_of_unclosed_tags():
    assert len(read_text(CASES / "unclosed.html").splitlines()) == 400


def test_an_email_that_is_wrapped_encoded_or_forwarded(read):
    flowed = "Content-Type: text/plain; format=flowed; delsp=yes\n\nMr Aber \ncrombie"
    assert read(f"Bcc: a@b.example\n{flowed}", "a.eml") == "Bcc: a@b.example\n\nMr Abercrombie"
    assert read("To: Ann\nContent-Transfer-Encoding: base64\n\nSGVsbG8=") == "To: Ann\n\nHello"
    forwarded = "Subject: Fwd\nContent-Type: message/rfc822\n\nSubject: Rent\n\n940"
    assert read(forwarded, "b.eml") == "Subject: Fwd\n\nSubject: Rent\n\n940"


def test_an_email_gives_its_headers_and_the_body_that_is_shown(read, told):
    message = EmailMessage()
    message["From"], message["Subject"], message["X-Route"] = "Zoë <z@a.example>", "Größe", "secret"
    message.set_content("plain")
    html = '<p style="display: none">secret</p><p>Grüße</p>'
    message.add_alternative(html, "html", charset="cp1252", cte="base64")
    message.add_attachment("secret", filename="terms.txt")
    assert read(bytes(message)) == "From: Zoë <z@a.example>\nSubject: Größe\n\nGrüße"
    assert "the attachment 'terms.txt'" in told()


@pytest.mark.parametrize(
    "page",
    [
        "<body bgcolor=black text=white>A",
        "<body bgcolor=black><a href=b>A</a>",
        "<style>:root {color-scheme: dark} body {background: #000}</style>A",
    ],
)
def test_a_dark_page_is_read(read, page):
    assert read(page, "page.html") == "A"


def test_word_leaves_out_what_is_blacked_out(read, told):
    marker, shade = '<w:highlight w:val="black"/>', '<w:shd w:val="clear" w:fill="000000"/>'
    runs = [run("x", marker), run("x", f'<w:color w:val="000000"/>{shade}'), run("A", shade)]
    runs += [run("B", f'<w:color w:val="FFFFFF"/>{marker}'), run("C", '<w:highlight w:val="red"/>')]
    assert read(word_file("".join(runs))) == "ABC"
    assert "hidden text (2 times)" in told()


def test_cells_beside_a_merged_one_stay_in_their_columns(read):
    document = docx.Document()
    table = document.add_table(3, 3)
    table.cell(0, 0).merge(table.cell(1, 0))
    table.cell(2, 0).merge(table.cell(2, 1))
    for place, word in {(0, 0): "a", (0, 2): "b", (1, 1): "c", (2, 0): "d", (2, 2): "e"}.items():
        table.cell(*place).text = word
    assert read(word_file(document=document)) == "a\t\tb\n\tc\t\nd\t\te"


def test_a_pdfs_subscripts(read):
    page = Canvas(buffer := io.BytesIO())
    line = page.beginText(50, 750)
    for number, part in enumerate(["H", "2", "O, FEV", "1", " 2.1 and C", "max", " 4 ", "mg"]):
        line.setFont("Helvetica", 8 if number % 2 else 12)
        line.setRise(-3 if number % 2 else 0)
        line.textOut(part)
    page.drawText(line)
    page.save()
    assert read(buffer.getvalue()) == "H₂O, FEV₁ 2.1 and C_(max) 4 mg"


def test_what_is_blacked_out_of_a_scan_is_left_out_of_its_text(read, told):
    page = Canvas(buffer := io.BytesIO())
    page.drawImage(ImageReader(Image.new("L", (60, 80), 240)), 0, 0, 595, 842)
    page.drawString(50, 700, "Payee is Ann Lee today", mode=3)
    page.rect(97, 696, 48, 15, fill=1)
    page.save()
    assert read(buffer.getvalue()).split() == ["Payee", "is", "today"]
    assert "hidden text on page 1" in told()


def test_an_email_whose_body_goes_on_after_an_attachment(read, told):
    pieces = EmailMessage()
    pieces.set_content("<p>One", "html")
    pieces.add_attachment(b"%PDF", "application", "pdf", disposition="inline", filename="a.pdf")
    pieces.add_attachment("<p>Two", "html", disposition="inline")
    message = EmailMessage()
    message.set_content("Plain")
    message.make_alternative()
    message.attach(pieces)
    content = b"To: a@b.example\nTo: c@b.example\n" + message.as_bytes()
    assert read(content) == "To: a@b.example\nTo: c@b.example\n\nOne\n\nTwo"
    assert "the attachment 'a.pdf'" in told()
