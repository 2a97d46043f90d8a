"""Labels from a table: its text, its columns, and what their cells mean."""
