kind: wsd
