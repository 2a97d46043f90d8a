policy: blocks
