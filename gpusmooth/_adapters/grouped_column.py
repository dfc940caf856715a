"""The value that `gpusmooth.grouped` returns. `narwhals/long_table.py` holds its adapter."""


class GroupedColumn:
    """A column of `table`, with one series for each distinct key in the columns `by`."""

    def __init__(self, table: object, column: str, by: tuple[str, ...]) -> None:
        self.table, self.column, self.by = table, column, by

    def __repr__(self) -> str:
        return f"<Column {self.column!r} grouped by {', '.join(map(repr, self.by))}>"
