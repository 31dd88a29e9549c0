"""A worker pod's readiness probe: `worker_ready.py GATEWAY_PORT`.

KubeRay's own probe passes before the model is loaded, which would let evictions outrun the workers.
"""

import json
import os
import sys
from http.client import HTTPConnection, HTTPException


def why_not_ready(port: int) -> str | None:
    connection = HTTPConnection(os.environ["FQ_RAY_IP"], port, timeout=3)
    headers = {"Authorization": f"Bearer {os.environ['BATON_ADMIN_KEY']}"}
    try:
        connection.request("GET", "/v1/cluster", headers=headers)
        response = connection.getresponse()
        body = response.read()
    except (OSError, HTTPException) as error:
        return f"The gateway does not answer: {error}"
    if response.status != 200:
        return f"The gateway answers with status {response.status}."
    states = [w["state"] for w in json.loads(body)["workers"] if w["node"] == os.environ["POD_IP"]]
    if "ready" in states:
        return None
    return f"This pod's worker is {states[0]}." if states else "No worker on this pod has joined the router."


if __name__ == "__main__":
    sys.exit(why_not_ready(int(sys.argv[1])))
