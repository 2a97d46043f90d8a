name: multi_output
