policy: stages
