"""The stages behind `read_table` and `read_series`.

text_file gives the text, and layout and cells find the table in it. Then measurements reads the numbers (with numbers
and missing_codes), and time_columns the times (with stamps and counted_times).
"""
