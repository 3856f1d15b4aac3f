# Set cluster._target_.
kind: own
