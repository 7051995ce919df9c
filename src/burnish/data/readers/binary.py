"""Parquet and workbooks. Their cells keep the types that the file gives them."""

from collections.abc import Iterable
from typing import Any

from burnish.data.readers.header import named_rows
from burnish.data.readers.source import File, Records
from burnish.data.table import Tally
from burnish.errors import BurnishError, listing, suggest

BATCH_ROWS = 1024


def check_distinct(name: str, columns: Iterable[Any]) -> None:
    names = [str(column) for column in columns]
    if len(set(names)) < len(names):
        raise BurnishError(f'{name}: two columns are named "{max(names, key=names.count)}". Rename one.')


def read_parquet(file: File, tally: Tally) -> Records:
    import pyarrow
    import pyarrow.parquet

    number = 0
    with file.open() as stream:
        try:
            parquet = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            check_distinct(file.name, parquet.schema_arrow.names)
            total = max(parquet.metadata.num_rows, 1)
            file.fraction_read = lambda: number / total
            for batch in parquet.iter_batches(BATCH_ROWS, use_threads=False):
                for values in batch.to_pylist():
                    number += 1
                    yield values, f"{file.name}, row {number}"
        except (pyarrow.ArrowException, UnicodeError, OverflowError) as error:
            raise BurnishError(f"{file.name} cannot be read as Parquet, from row {number + 1}: {error}") from None


def read_workbook(file: File, tally: Tally) -> Records:
    import python_calamine

    with file.open() as stream:
        try:
            sheet = _sheet(file, python_calamine.load_workbook(stream))
        except python_calamine.CalamineError as error:
            raise BurnishError(
                f"{file.name} cannot be read as a workbook ({error}). Save it again without a password, "
                "or set data.format if it is something else."
            ) from None
    if sheet.start is None:
        return
    number, height = 0, sheet.end[0] + 1
    file.fraction_read = lambda: number / height
    # The iterator gives the empty rows above the first cell, so that rows are numbered as the user sees them.
    rows = named_rows(file, enumerate(sheet.iter_rows(), 1), tally, unit="row")
    for values, where in rows:
        number = int(where.rpartition(" ")[2])
        yield values, where


def _sheet(file: File, book: Any) -> Any:
    from python_calamine import SheetTypeEnum, SheetVisibleEnum

    if (name := file.options.sheet) is not None:
        if name not in book.sheet_names:
            raise BurnishError(
                f'{file.name} has no sheet "{name}", which data.sheet names.{suggest(name, book.sheet_names)}'
            )
        return book.get_sheet_by_name(name)
    sheets = [
        book.get_sheet_by_name(about.name)
        for about in book.sheets_metadata
        if about.typ == SheetTypeEnum.WorkSheet and about.visible == SheetVisibleEnum.Visible
    ]
    filled = [sheet for sheet in sheets if sheet.start is not None]
    if not filled:
        raise BurnishError(f"{file.name} has no rows.")
    if len(filled) > 1:
        raise BurnishError(
            f"{file.name} has the sheets {listing(sheet.name for sheet in filled)}. Choose one with data.sheet."
        )
    return filled[0]
