kind: value
