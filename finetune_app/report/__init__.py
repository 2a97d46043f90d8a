"""Run folders to one self-contained HTML page.

page.py      fills the templates, and builds their tables of classes
runs.py      reads a run folder, and compares several
charts.py    draws the figures
"""
