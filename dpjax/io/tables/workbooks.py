"""The cells of a spreadsheet, by calamine, and which of its sheets is the table.

Calamine gives a cell that shows 20% as 0.2, with no sign of its format. Such cells become the text
"20%" here, which is then read just as it is in a CSV file.
"""

import io
import re
import zipfile
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import python_calamine
from lxml import etree

from dpjax.errors import InputError, unknown
from dpjax.io.content import ZIP, members, reading, with_members
from dpjax.io.tables import layout
from dpjax.io.tables.table import Options, fold, listed

Cells = list[list[Any]]  # by row; "" is an empty cell
Percent = Callable[[float], str]

_PERCENT_IDS = {"9", "10"}  # Excel's own formats 0% and 0.00%
_MOST_EMPTY = 2_000_000  # cells in the rectangle that calamine makes, beyond those of the file
_OFFICE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}"
_PARSER = etree.XMLParser(resolve_entities=False)


def read_sheet(source: str, content: bytes, options: Options) -> tuple[str, Cells]:
    """Return the name and the cells of the sheet that holds the table."""

    def percent(value: float) -> str:
        text = f"{Decimal(repr(value)).scaleb(2):f}%"
        return text.replace(".", ",") if options.decimal == "comma" else text

    with reading(source, "a spreadsheet"):
        is_zip = content.startswith(ZIP)
        book = python_calamine.load_workbook(
            _mended(source, content, percent, options.guess) if is_zip else io.BytesIO(content)
        )
        name = _choose(source, book, options)
        cells: Cells = book.get_sheet_by_name(name).to_python(skip_empty_area=False)
        if not is_zip:
            _mark_xls_percentages(content, name, cells, percent)
    return name, cells


def top_rows(cells: Cells) -> layout.Rows:
    """Return a sheet's first rows as text, in which to look for the header."""
    return layout.filled([list(map(_shown, row)) for row in cells[: layout.WITHIN]])


def _shown(cell: object) -> str:
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def _choose(source: str, book: python_calamine.CalamineWorkbook, options: Options) -> str:
    """Return the sheet that is asked for, or else the only visible one that could be the table."""
    if options.sheet is not None:
        for name in book.sheet_names:
            if fold(name) == fold(options.sheet):
                return name
        raise unknown("sheet", options.sheet, book.sheet_names, source)
    visible = [
        sheet.name
        for sheet in book.sheets_metadata
        if sheet.visible == python_calamine.SheetVisibleEnum.Visible
        and sheet.typ == python_calamine.SheetTypeEnum.WorkSheet
    ]
    if len(visible) == 1:
        return visible[0]
    fits = {}
    for name in visible:
        sheet = book.get_sheet_by_name(name)
        if top := top_rows(sheet.to_python(skip_empty_area=False, nrows=layout.WITHIN)):
            fits[name] = layout.fit(top, options)[0] if options.expected else layout.has_values(top)
    best = [name for name, fit in fits.items() if fit == max(fits.values())]
    if len(best) > 1:
        raise InputError(
            f"{source}: the sheets {listed(best)} could each be the table; "
            "choose one with sheet=, or save it as a file of its own"
        )
    return (best or book.sheet_names)[0]


def _mended(source: str, content: bytes, percent: Percent, guess: bool) -> io.BytesIO:
    """Return an xlsx or ods file with its percentages as text, and without far, blank cells."""
    names, changed = members(source, content), {}
    if "xl/workbook.bin" in names:
        raise InputError(f"{source} is xlsb, whose percentages cannot be told; save it as xlsx")
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if "content.xml" in names and b'"percentage"' in (xml := archive.read("content.xml")):
            changed["content.xml"] = _with_ods_percentages(xml, percent)
        styles = _percent_styles(archive.read("xl/styles.xml")) if "xl/styles.xml" in names else ()
        for name in filter(re.compile(r"xl/worksheets/[^/]+\.xml").fullmatch, names):
            xml = original = archive.read(name)
            if _is_mostly_empty(xml):
                xml = _without_blank_cells(source, xml, archive, guess)
            if any(f's="{style}"'.encode() in xml for style in styles):
                xml = _with_xlsx_percentages(xml, set(styles), percent)
            if xml is not original:
                changed[name] = xml
        return with_members(archive, changed) if changed else io.BytesIO(content)


def _is_percent(number_format: str) -> bool:
    """Tell whether a format multiplies by 100. A sign in quotes or after a backslash does not."""
    return "%" in re.sub(r'"[^"]*"|[\\_*].|\[[^\]]*\]', "", number_format)


def _percent_styles(xml: bytes) -> list[str]:
    """List the numbers of the cell styles that show a percentage."""
    styles = etree.fromstring(xml, _PARSER)
    own = styles.iterfind("{*}numFmts/{*}numFmt")
    ids = _PERCENT_IDS | {x.get("numFmtId") for x in own if _is_percent(x.get("formatCode", ""))}
    used = enumerate(styles.iterfind("{*}cellXfs/{*}xf"))
    return [str(number) for number, style in used if style.get("numFmtId") in ids]


def _with_xlsx_percentages(xml: bytes, styles: set[str], percent: Percent) -> bytes:
    sheet = etree.fromstring(xml, _PARSER)
    for cell in sheet.iter("{*}c"):
        if cell.get("s") in styles and cell.get("t", "n") == "n" and cell.findtext("{*}v"):
            cell.set("t", "str")
            value = cell.find("{*}v")
            value.text = percent(float(value.text))
    return bytes(etree.tostring(sheet))


def _with_ods_percentages(xml: bytes, percent: Percent) -> bytes:
    document = etree.fromstring(xml, _PARSER)
    for cell in document.iterfind(f".//*[@{_OFFICE}value-type='percentage']"):
        cell.set(f"{_OFFICE}value-type", "string")
        cell.set(f"{_OFFICE}string-value", percent(float(cell.attrib.pop(f"{_OFFICE}value"))))
    return bytes(etree.tostring(document))


def _mark_xls_percentages(content: bytes, name: str, cells: Cells, percent: Percent) -> None:
    import xlrd

    book = xlrd.open_workbook(
        file_contents=content, formatting_info=True, on_demand=True, logfile=io.StringIO()
    )
    formats = {key for key, each in book.format_map.items() if _is_percent(each.format_str or "")}
    if styles := {style.xf_index for style in book.xf_list if style.format_key in formats}:
        sheet = book.sheet_by_name(name)
        for number, row in enumerate(cells):
            for column, cell in enumerate(row):
                if type(cell) in (int, float) and sheet.cell_xf_index(number, column) in styles:
                    row[column] = percent(float(cell))


def _is_mostly_empty(xml: bytes) -> bool:
    """Tell whether the rectangle around a sheet's cells is far larger than they are."""
    last = re.match(rb'r="[A-Z]*(\d+)"', xml[xml.rfind(b'r="', 0, xml.rfind(b"sheetData")) :][:20])
    letters = max(re.findall(rb' r="([A-Z]{2,3})\d', xml), key=lambda x: (len(x), x), default=b"Z")
    width = sum((letter - ord("@")) * 26**place for place, letter in enumerate(letters[::-1]))
    return bool(last and int(last[1]) * width > len(xml) + _MOST_EMPTY)


def _without_blank_cells(source: str, xml: bytes, archive: zipfile.ZipFile, guess: bool) -> bytes:
    """Remove the cells that hold only a format, and refuse a sheet that stays too large.

    With `guess`, spaces go too. In a release, one far cell would so remove others' rows of spaces.
    """
    shared = "xl/sharedStrings.xml"
    strings = (
        etree.fromstring(archive.read(shared), _PARSER) if shared in archive.namelist() else ()
    )
    blanks = {str(i) for i, each in enumerate(strings) if not "".join(each.itertext()).strip()}
    sheet = etree.fromstring(xml, _PARSER)
    for row in list(sheet.iter("{*}row")):
        for cell in list(row):
            text = "".join(cell.itertext()).strip()
            is_spaces = not text or (cell.get("t") == "s" and text in blanks)
            if not len(cell) or (guess and is_spaces):
                row.remove(cell)
        if not len(row):
            row.getparent().remove(row)
    if _is_mostly_empty(xml := bytes(etree.tostring(sheet))):
        far = max((cell.get("r", "") for cell in sheet.iter("{*}c")), key=len)
        raise InputError(f"{source}: the cell {far} lies far from the others; delete it")
    return xml
