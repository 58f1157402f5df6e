"""Reading CSV files, workbooks and Parquet data sets as users save them."""

import gzip
import re
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from tests.helpers import read_file
from triad_mlflow.data import reading
from triad_mlflow.data.columns import Column
from triad_mlflow.data.levels import Levels

COLUMNS = [Column("amount"), Column("code", Levels(["007", "None", "NA", "a"]))]
EXPECTED = {"amount": [1234.5, None, -0.25], "code": ["007", "None", "NA"], "bad": ["1", "0", "0"]}
CSV = "amount,code,bad\n1234.5,007,1\n,None,0\n-0.25,NA,0\n"
GERMAN_CSV = "amount;code;bad\n1.234,5;007;1\n;None;0\n-0,25;NA;0\n"
NOTES_TEMPLATE = "amount,code,bad,note\n1,a,1,ok\n2,a,0,{}\n3,a,1,ok\n4,a,0,{}\n5,a,1,ok\n"
SHEET_ROWS = [["Loans"], [], list(EXPECTED), *zip(*EXPECTED.values(), strict=True)]


def read_columns(path, columns=COLUMNS, **file_format):
    return read_file(path, columns, ["bad"], **file_format)


# The default file name has glob characters, which must not be expanded.
def read_content(directory, content, file_name="data [1]*.csv", columns=COLUMNS, **file_format):
    """Write `content` to a file in `directory`, and read its columns."""
    path = directory / file_name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_columns(path, columns, **file_format)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (CSV, {}),
        ("\ufeff" + CSV.replace("\n", "\r\n"), {}),
        (CSV.replace("\n", "\r"), {}),
        (CSV.replace(",", "\t"), {}),
        (CSV.replace(",", "|").rstrip(), {}),
        (GERMAN_CSV, {}),
        ("sep=;\n" + GERMAN_CSV, {}),
        ("Bad loans, by amount, 2026\nSource: x\n\n" + GERMAN_CSV, {}),
        ('"Loans of March\n' + CSV, {}),
        ("Report,,\n,,\n" + CSV.replace("\n,N", "\n\n,,\n  \n,N") + ",,\n", {}),
        (CSV.replace("amount,code", " Amount ,CODE").replace("1234.5", " 1234.5 "), {}),
        (CSV.replace("amount,", '"amount\n", ').replace("007", ' "007"'), {}),
        (CSV.replace("1234.5", '"1,234.5"').replace("-0", "\N{MINUS SIGN}0"), {}),
        (CSV.replace("1234.5", '"$1,234.5"').replace("-0", "-$0"), {}),
        (GERMAN_CSV.replace(",5;", ",5 €;"), {}),
        (CSV.replace("\n", ",\n"), {}),
        (re.sub("(?m)^(?=.)", "7,", CSV)[1:], {}),  # An unnamed index column.
        (CSV.replace("\n,N", "\nNULL,N"), {}),
        (CSV.replace("\n,N", "\n#N/A,N"), {}),
        (CSV.replace("\n,N", "\n ?,N"), {"missing": ["?"]}),
        (GERMAN_CSV.replace("\n;N", "\n-999,90;N"), {"missing": ["-999,9"]}),
        (CSV.encode("utf-16"), {"encoding": "utf-16"}),
        (("Année\n" + CSV).encode("latin-1"), {"encoding": "latin-1"}),
        (CSV, {"file_name": "month=2026-03/clean.csv"}),
    ],
)
def test_read_csv_any_dialect_gives_same_values(tmp_path, content, options):
    assert read_content(tmp_path, content, **options) == EXPECTED


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zip"])
def test_read_csv_compressed_file_is_read_unless_truncated(tmp_path, suffix):
    path = tmp_path / f"data.csv.{suffix}"
    pd.DataFrame(EXPECTED).to_csv(path, index=False)
    assert read_columns(path) == EXPECTED

    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=f"Cannot read {path.name}"):
        read_columns(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (NOTES_TEMPLATE.format('"urgent', "ok"), "Line 3 .*stray quote"),
        (NOTES_TEMPLATE.format('"urgent', 'screen 55"'), "Line 3 .*down to line 5"),
        (NOTES_TEMPLATE.format('"55\\" TV"', "ok"), "Line 3 .*stray quote"),
        (CSV + '5,"x,1\n6,y",0\n', "Line 5 .*down to line 6"),
        (
            NOTES_TEMPLATE.format('"big, red', "ok").replace("3,a,1,ok", '3,a,1,55"'),
            "Line 3 .*down to line 4",
        ),
        (CSV + "Confidential,,\n", "Line 5 .* like a note"),
        (CSV + "€94.000,x,1\n", "Line 5 .*'€94.000'"),
        (
            NOTES_TEMPLATE.format("ok", "ok").replace("2,a,0,ok", ",Office Total,4,"),
            "Line 3 .*'Office Total'",
        ),
        (CSV + ",Total,1\n5,x,1\n,Total,1\n", "Line 5 .*'Total'"),
        (CSV + "5,x\n", "Line 5 .* has 2 cells"),
        (CSV + "5,5,x,1\n", "Line 5 .* has 4 cells"),
        (CSV + "1,180,x,\n", "Line 5 .* has 4 cells"),
        (CSV.replace("\n", ",\n") + "5,1,\n", "Line 5 .* has 3 cells"),
        (CSV.replace("\n", ",\n") + "1,180,x,1\n", "Line 5 .* column without a name"),
        (CSV + CSV, "Line 5 .* repeats the header"),
        ("7,NA,1\n" + CSV, "Line 1 .* above the header"),
        (CSV.partition("\n")[2], "no header"),
        (CSV + "Source: the bureau,,\n", "Line 5 .* like a note"),
        (CSV + "12 EUR,x,1\n", "Line 5 .*'amount' is numeric.*'12 EUR'"),
        (CSV + '"1,5",x,1\n', "Line 5 .*contains '1,5'"),
        (CSV + "$5,x,1\n€6,x,1\n", r"Line 6 .* has the unit \$ but contains '€6'"),
        (CSV + "13.5%,x,1\n", "Line 5 .* 25% as 25 or as 0.25"),
        (CSV + "Total,,1\n", "Line 5 .*'Total'"),
        (CSV + ",Subtotal,1\n5,x,1\n", "Line 5 .*'Subtotal'"),
        ("amount;code;bad\n1.234;a;1\n", "--decimal"),
        ("amount\tcode\tbad\n85.000\ta\t1\n", "--decimal"),
        ('amount,code,bad\n"1,234",a,1\n', "--decimal"),
        ("amount,code,bad,code\n1,a,1,b\n", "'code' appears 2 times"),
        ("amount,bad\n1,1\n", "Missing column 'code'"),
        (CSV.replace("None", "Né").encode("latin-1"), "--encoding"),
        (CSV.encode("utf-16"), "--encoding"),
        (gzip.compress(CSV.encode(), mtime=0), "not utf-8 text"),
        ("", "is empty"),
    ],
)
def test_read_csv_malformed_or_ambiguous_content_raises(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read_content(tmp_path, content)


def test_read_csv_records_resembling_total_or_note_are_read(tmp_path):
    content = "code,amount,bad\nTotal loss,1,1\nA9,,\nTotal loss,,0\n"
    assert read_content(tmp_path, content)["code"] == ["Total loss", "A9", "Total loss"]


def test_read_csv_multiline_field_keeps_records_and_line_numbers(tmp_path):
    content = NOTES_TEMPLATE.format('"called,\n""twice"""', "ok")
    assert read_content(tmp_path, content)["amount"] == [1, 2, 3, 4, 5]
    with pytest.raises(ValueError, match="Line 8 "):
        read_content(tmp_path, content + "6,a\n")


@pytest.mark.parametrize("batch_size", [1, 100])
def test_read_csv_decimal_mark_applies_to_all_batches(tmp_path, monkeypatch, batch_size):
    def read_amounts(content, **file_format):
        return read_content(tmp_path, content, **file_format)["amount"]

    monkeypatch.setattr(reading, "get_batch_size", lambda _: batch_size)
    assert read_amounts("amount;code;bad\n1,5;a;1\n1.234;a;1\n") == [1.5, 1234]
    assert read_amounts("amount;code;bad\n1.234;a;1\n", decimal=".") == [1.234]
    assert read_amounts('amount,code,bad\n"$9,500",a,1\n') == [9500]
    for conflicting_lines in ('1.234,a,1\n"1,5",a,1\n', '"1,5",a,1\n1.234,a,1\n'):
        with pytest.raises(ValueError, match="with the decimal mark"):
            read_amounts("amount,code,bad\n" + conflicting_lines)


def test_read_csv_numeric_categories_use_decimal_mark_of_file(tmp_path):
    column = Column("rate", Levels([1, 2.5, 1000]))
    values = read_content(tmp_path, "rate;bad\n2,5;1\n1.000;0\n01;0\n", columns=[column])["rate"]
    assert column.encode_values(np.array(values, object)).tolist() == [1, 2, 0]


def write_xlsx(path, **sheets):
    """Write each sheet's rows from cell B3, with "#DIV/0!" as an error and "merged" as a merge."""
    with xlsxwriter.Workbook(path) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for row_index, row in enumerate(rows, start=2):
                sheet.write_row(row_index, 1, row)
                if "#DIV/0!" in row:
                    sheet.write_formula(row_index, 1, "=1/0", value="#DIV/0!")
                if "merged" in row:
                    sheet.merge_range(row_index, 1, row_index + 1, 1, data=5)


def write_ods(path, rows):
    """Write a minimal OpenDocument spreadsheet. A value that starts with "<" is raw XML."""

    def format_cell(value):
        if str(value).startswith("<"):
            return value
        paragraph = f"<text:p>{value}</text:p>"
        return f'<table:table-cell office:value-type="string">{paragraph}</table:table-cell>'

    namespaces = "".join(
        f' xmlns:{prefix}="urn:oasis:names:tc:opendocument:xmlns:{prefix}:1.0"'
        for prefix in ("office", "table", "text", "manifest")
    )
    row_elements = "".join(
        f"<table:table-row>{''.join(map(format_cell, row))}</table:table-row>" for row in rows
    )
    table = f'<table:table table:name="S">{row_elements}</table:table>'
    content = f"<office:document-content{namespaces}>{table}</office:document-content>"
    with ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", f"<manifest:manifest{namespaces}/>")
        archive.writestr("content.xml", content)


@pytest.mark.parametrize("engine", ["openpyxl", "xlsxwriter"])
def test_read_xlsx_uncalculated_formula_raises_only_in_used_column(engine, tmp_path):
    path = tmp_path / "a.xlsx"
    frame = pd.DataFrame(EXPECTED).assign(note="=1+1")
    frame.to_excel(path, index=False, engine=engine)
    assert read_columns(path) == EXPECTED

    frame["amount"] = frame["amount"].astype(object).mask(frame.index == 1, "=2*3")
    frame.iloc[:, ::-1].to_excel(path, index=False, engine=engine)
    with pytest.raises(ValueError, match=r"Row 3 .* never calculated"):
        read_columns(path)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("<table:covered-table-cell/>", "merged"),
        ('<table:table-cell table:formula="of:=1"/>', "never calculated"),
    ],
)
def test_read_ods_cell_without_value_raises_only_in_used_column(cell, message, tmp_path):
    path = tmp_path / "a.ods"
    first_rows = [["note", "amount", "code", "bad"], ["x", 1, "a", 1]]
    write_ods(path, [*first_rows, [cell, 2, "a", 0]])
    assert read_columns(path)["amount"] == [1, 2]

    write_ods(path, [*first_rows, ["y", cell, "a", 0]])
    with pytest.raises(ValueError, match=f"Row 3 .*{message}"):
        read_columns(path)


def test_read_xlsx_several_sheets_requires_unique_match_or_sheet_name(tmp_path):
    path = tmp_path / "a.xlsx"
    write_xlsx(path, notes=[["About the amount"]], loans=SHEET_ROWS)
    assert read_columns(path) == EXPECTED

    write_xlsx(path, march=SHEET_ROWS[:4], april=SHEET_ROWS)
    with pytest.raises(ValueError, match=r"'march', 'april' .* --sheet"):
        read_columns(path)
    assert read_columns(path, sheet="April") == EXPECTED


def test_read_xlsx_csv_content_raises(tmp_path):
    with pytest.raises(ValueError, match=r"Cannot read a\.xlsx as a workbook"):
        read_content(tmp_path, CSV, "a.xlsx")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (["#DIV/0!", "a", 1], "Row 9 of sheet 'loans' .*'#DIV/0!'"),
        (["1.234", "a", 1], "Row 9 .*--decimal"),
        (["merged", "a", 1], "Row 10 .*merged"),
        (["Total", None, 1], "Row 9 .*'Total'"),
        ([1, "a", 1, 5], "Row 9 .* without a name"),
    ],
)
def test_read_xlsx_invalid_row_raises_with_row_number(tmp_path, row, message):
    path = tmp_path / "a.xlsx"
    write_xlsx(path, loans=[*SHEET_ROWS, row])
    with pytest.raises(ValueError, match=message):
        read_columns(path)


def test_read_percent_column_accepts_percentages_and_rejects_xlsx_fractions(tmp_path):
    columns = [Column("rate", unit="%")]
    content = "rate,bad\n13.56%,1\n7 %,0\n9.5,0\n"
    assert read_content(tmp_path, content, columns=columns)["rate"] == [13.56, 7, 9.5]

    path = tmp_path / "a.xlsx"
    write_xlsx(path, loans=[["rate", "bad"], [0.1356, 1], [0.07, 0]])
    with pytest.raises(ValueError, match="stores a cell that shows 25%"):
        read_columns(path, columns)


def test_read_parquet_partitions_keep_values_and_require_same_columns(tmp_path):
    directory = tmp_path / "dataset"
    table = pa.table(EXPECTED | {"code": ["007", None, "a/b"]})
    pq.write_to_dataset(table, directory, partition_cols=["code"])
    actual = pd.DataFrame(read_columns(directory)).sort_values("amount", ignore_index=True)
    expected = table.to_pandas().sort_values("amount", ignore_index=True)
    pd.testing.assert_frame_equal(actual, expected)

    pq.write_table(table.drop(["code", "bad"]), directory / "code=007/z.parquet")
    with pytest.raises(ValueError, match=r"only one of .* has 'bad'"):
        read_columns(directory)


@pytest.mark.parametrize(
    "log_path", ["_delta_log/0.json", "metadata/v1.metadata.json", ".hoodie/x", "_spark_metadata/0"]
)
@pytest.mark.parametrize("directory", ["lake", "lake/table", "lake/table/data/month=3"])
def test_read_parquet_table_with_transaction_log_raises(tmp_path, log_path, directory):
    for relative_path in (log_path, "data/month=3/0.parquet"):
        path = tmp_path / "lake/table" / relative_path
        path.parent.mkdir(parents=True)
        pq.write_table(pa.table(EXPECTED), path)
    with pytest.raises(ValueError, match="deleted or superseded rows"):
        read_columns(tmp_path / directory)


@pytest.mark.parametrize(
    "arrow_type", [pa.decimal128(9, 2), pa.string_view(), pa.float32(), pa.int64()]
)
def test_read_parquet_missing_marker_applies_to_any_column_type(tmp_path, arrow_type):
    path = tmp_path / "a.parquet"
    values = pa.array(["-999", "5"]).cast(arrow_type)
    pq.write_table(pa.table(dict.fromkeys(EXPECTED, values)), path)
    columns = read_columns(path, missing=["-999"])
    assert [(first, float(second)) for first, second in columns.values()] == [(None, 5)] * 3
