def centre(values):
    return values.mean()
