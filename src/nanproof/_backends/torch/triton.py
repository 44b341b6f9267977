def serves(device):
    return False
