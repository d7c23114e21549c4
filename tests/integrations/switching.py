from compiled_optim.integrations.switch.switched import switches


def steps_taken(optimizer):
    """How many steps of one of torch's optimizers were ours."""
    return switches[id(optimizer)].own_steps if id(optimizer) in switches else 0
