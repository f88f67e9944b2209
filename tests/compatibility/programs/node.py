"""node.py FILE: answer one of Flower's messages as a SuperNode does. The reply takes the request's place."""

import pickle
import sys
from pathlib import Path

from unskew.client.runtime import app
from unskew.protos.messages import claim_identity

claim_identity()
file = Path(sys.argv[1])
file.write_bytes(pickle.dumps(app(*pickle.loads(file.read_bytes()))))
