name: multi_label
