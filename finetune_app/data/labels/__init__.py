"""Labels from a table.

`readers` turns a file into a DataFrame. `read_samples` in `sources/label_file.py` turns that and a
`LabelSpec` into samples: it holds the cells as a `Table`, gives each column a role (`columns`), and
lets the task's subclass of `Labels` (`kind`) read the label columns.
"""
