"""Formats a spreadsheet's cell as Excel displays it.

calamine gives values without their number formats, so `15%` would be trained as `0.15` and `007` as `7`. The
formats are looked up in the .xlsx file, and the common ones are applied. Any other gives the plain value.
"""

from __future__ import annotations

import calendar
import re
import zipfile
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Decimal, localcontext
from pathlib import Path
from xml.etree import ElementTree

# Formats that a file names only by number. Those for dates depend on the reader's locale, and are left out.
_BUILT_IN = {
    "1": "0", "2": "0.00", "3": "#,##0", "4": "#,##0.00", "9": "0%", "10": "0.00%",
    "15": "d-mmm-yy", "16": "d-mmm", "17": "mmm-yy", "18": "h:mm AM/PM", "19": "h:mm:ss AM/PM",
    "20": "h:mm", "21": "h:mm:ss", "37": "#,##0;(#,##0)", "38": "#,##0;(#,##0)",
    "39": "#,##0.00;(#,##0.00)", "40": "#,##0.00;(#,##0.00)",
}  # fmt: skip
_LITERAL = r'"[^"]*"|\\.|[_*].|\[[^\]]*\]'
_NUMBER_TOKEN = re.compile(rf"{_LITERAL}|[#0](?:[#0,]*[#0])?(?:\.[#0]+)?|.")
_DATE_TOKEN = re.compile(rf"{_LITERAL}|am/pm|y+|m+|d+|h+|s+|.", re.IGNORECASE)


def number_formats(path: Path, title: str) -> dict[tuple[int, int], str]:
    """Returns a sheet's number formats by (row, column), from 0. Only .xlsx files have them."""
    if not zipfile.is_zipfile(path):
        return {}
    with zipfile.ZipFile(path) as archive:
        if not {"xl/styles.xml", "xl/workbook.xml"} <= set(archive.namelist()):
            return {}
        styles = ElementTree.fromstring(archive.read("xl/styles.xml"))
        custom = {each.get("numFmtId"): each.get("formatCode") for each in styles.iterfind("{*}numFmts/*")}
        format_ids = [each.get("numFmtId", "") for each in styles.iterfind("{*}cellXfs/*")]
        codes = {
            str(style): custom.get(number) or _BUILT_IN.get(number) for style, number in enumerate(format_ids)
        }
        if not any(codes.values()):
            return {}
        formats = {}
        with archive.open(_sheet_file(archive, title)) as file:
            for _, element in ElementTree.iterparse(file):
                code = codes.get(element.get("s", "0"))
                if code and element.tag.endswith("}c") and element.get("r") and len(element):
                    formats[_position(element.attrib["r"])] = code
                elif element.tag.endswith("}row"):
                    element.clear()
        return formats


def _sheet_file(archive: zipfile.ZipFile, title: str) -> str:
    """Returns the path of a sheet's XML file in the archive."""
    sheets = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind("{*}sheets/*")
    sheet = next(each for each in sheets if each.get("name") == title)
    link = next(value for key, value in sheet.items() if key.endswith("}id"))
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    target = next(each.attrib["Target"] for each in links if each.get("Id") == link)
    return target[1:] if target.startswith("/") else f"xl/{target}"


def _position(reference: str) -> tuple[int, int]:
    """Converts a reference such as `B3` to (row, column), from 0."""
    letters = reference.rstrip("0123456789")
    column = 0
    for letter in letters:
        column = column * 26 + ord(letter) - ord("A") + 1
    return int(reference[len(letters) :]) - 1, column - 1


def cell_text(value: object, code: str | None) -> str:
    """Returns the displayed text of a cell whose number format is `code`."""
    if isinstance(value, bool):
        return "TRUE" if value else "FALSE"
    if isinstance(value, int | float):
        number = Decimal(f"{value:.15g}")  # Excel keeps 15 digits
        return (code and _format_number(number, code)) or f"{number:f}"
    if isinstance(value, date | time):
        return (code and _format_datetime(value, code)) or str(value)
    if isinstance(value, timedelta):
        minutes, seconds = divmod(round(value.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return str(value).replace("\r\n", "\n")


def _format_number(number: Decimal, code: str) -> str | None:
    """Applies formats such as `000`, `0.0%` and `"$"#,##0.00`. Returns None for any other."""
    sections = code.split(";")
    has_own_sign = number < 0 and len(sections) > 1
    tokens = _NUMBER_TOKEN.findall(sections[1] if has_own_sign else sections[0])
    patterns = [token for token in tokens if token[0] in "#0"]
    is_unusual = {"E", "e", "?", "/", ",", "."} & set(tokens)  # exponents, fractions and scaling
    has_condition = re.search(r"\[[<>=]", code)
    if len(patterns) != 1 or is_unusual or has_condition:
        return None
    whole, _, fraction = patterns[0].partition(".")
    with localcontext() as context:
        context.rounding = ROUND_HALF_UP
        scaled = abs(number) * (100 if "%" in tokens else 1)
        grouping = "," if "," in whole else ""
        digits, _, decimals = f"{scaled:{grouping}.{len(fraction)}f}".partition(".")
    decimals = decimals.rstrip("0").ljust(fraction.count("0"), "0")
    shown = digits.zfill(whole.count("0")) + (f".{decimals}" if decimals else "")
    text = "".join(shown if token == patterns[0] else _literal_text(token) for token in tokens).strip()
    return f"-{text}" if number < 0 and not has_own_sign else text


def _format_datetime(value: date | time, code: str) -> str | None:
    """Applies formats such as `dd/mm/yyyy` and `h:mm AM/PM`, in English. Returns None for any other."""
    if isinstance(value, time):
        moment = datetime.combine(date.min, value)
    elif isinstance(value, datetime):
        moment = value
    else:
        moment = datetime.combine(value, time.min)
    tokens = _DATE_TOKEN.findall(code.split(";")[0])
    fields = [token.lower() for token in tokens if token[0].isascii() and token[0].isalnum()]
    hour = (moment.hour % 12 or 12) if "am/pm" in fields else moment.hour
    texts = {
        "yyyy": f"{moment.year}", "yy": f"{moment.year % 100:02}",
        "am/pm": "AM" if moment.hour < 12 else "PM",
        "mmm": calendar.month_abbr[moment.month], "mmmm": calendar.month_name[moment.month],
        "ddd": calendar.day_abbr[moment.weekday()], "dddd": calendar.day_name[moment.weekday()],
    }  # fmt: skip
    shown = []
    for index, field in enumerate(fields):
        # `m` is the minute after an hour or before a second, and otherwise the month.
        before, after = "".join(fields[:index]), "".join(fields[index + 1 :])
        is_minute = before.endswith("h") or after.startswith("s")
        month_or_minute = moment.minute if is_minute else moment.month
        number = {"d": moment.day, "h": hour, "m": month_or_minute, "s": moment.second}.get(field[0])
        if field in texts:
            shown.append(texts[field])
        elif number is not None and len(field) <= 2:
            shown.append(f"{number:0{len(field)}}")
        else:
            return None
    values = iter(shown)
    return "".join(
        next(values) if token.lower() in fields else _literal_text(token) for token in tokens
    ).strip()


def _literal_text(token: str) -> str:
    if token.startswith("["):  # a currency as in `[$€-407]`, or else a colour or a locale
        return token[2:-1].partition("-")[0] if token.startswith("[$") else ""
    if token.startswith(("_", "*")):  # padding
        return ""
    return token.strip('"').removeprefix("\\")
