"""Writing answers back into a table, while every other cell keeps the text that its file gave it."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from thesis_ext.io.columns import fold
from thesis_ext.io.reader.numbers import as_text
from thesis_ext.io.report import Report

_PLAIN_NUMBER = r"-?[0-9]+(?:\.[0-9]+)?"


@dataclass(frozen=True)
class TextTable:
    """Every cell as the file has it, in `text`, and the model's columns as `numbers`."""

    text: pd.DataFrame
    numbers: pd.DataFrame
    report: Report

    def with_numbers(self, numbers: pd.DataFrame) -> pd.DataFrame:
        """The table with these columns for its own. A plain number that has not changed keeps its digits."""
        table = self.text.copy(deep=False)
        for name, values in numbers.items():
            if name not in self.numbers:  # Labels, which change only where they were empty.
                table[name] = values.astype(object)
                continue
            text = as_text(table[name])
            plain = text.where(text.str.fullmatch(_PLAIN_NUMBER), "nan").to_numpy(object).astype(float)
            same = plain == values.to_numpy()
            if not same.any():
                table[name] = values
                continue
            cells = np.where(same, text.to_numpy(object), values.to_numpy(object))
            # Among counts, 12.0 would change the column's type.
            if not text[same].str.contains(".", regex=False).any():
                whole = ~same & np.isnan(plain) & (values % 1 == 0).to_numpy() & (values.abs() < 2**53).to_numpy()
                cells[whole] = [str(int(value)) for value in values[whole]]
            table[name] = cells
        return table

    def with_added(self, answers: pd.DataFrame) -> pd.DataFrame:
        """The table and then `answers`. If it has a column "score" already, the new one is "score (2)"."""
        taken, names = set(map(fold, self.text.columns)), []
        for name in answers.columns:
            spellings = [name, *(f"{name} ({number + 2})" for number in range(len(taken)))]
            names.append(next(spelling for spelling in spellings if fold(spelling) not in taken))
        return pd.concat([self.with_numbers(self.numbers), answers.set_axis(names, axis=1)], axis=1)
