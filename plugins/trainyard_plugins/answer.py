"""Answers a question of `trainyard.host.asking`. The answer is the last line, as a library may print others."""

import json
import os
import pkgutil
import sys

if __name__ == "__main__":
    function, arguments = json.load(sys.stdin)
    print(f"\n{json.dumps(pkgutil.resolve_name(function)(*arguments))}", flush=True)
    os._exit(0)  # torch takes most of a second to unload
