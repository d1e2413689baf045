"""The stages behind `read_table` and `read_series`. Arrow splits the cells and converts them.

sources opens the file, and layout and cells find the table in it. Then measurements reads the numbers, of DataFrames
too (with numbers and sentinels), and time_columns the times (with stamps and counted_times).
"""
