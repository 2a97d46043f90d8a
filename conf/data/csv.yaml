source: csv
