name: single_label
