# A finetuning-scheduler schedule, as in thaw.file=schedule.yaml
file: ???
