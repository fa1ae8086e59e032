dialect: ge
doc: Ops of CANN's Graph Engine, with the ports, attrs and defaults of its public prototypes.
ops: {}  # Each op family has a file of its own.
