"""Calls a service with KServe's own client, and prints what that returns. It has its own venv."""

import asyncio
import json
import sys

import numpy as np
from kserve import InferenceRESTClient, InferInput, InferRequest, RESTConfig


async def main(url, rows):
    client = InferenceRESTClient(RESTConfig(protocol="v2"))
    found = {
        "live": await client.is_server_live(url),
        "ready": await client.is_server_ready(url),
        "model ready": await client.is_model_ready(url, "turbine"),
    }
    for binary in (False, True):
        features = InferInput("features", list(rows.shape), "FP64")
        features.set_data_from_numpy(rows, binary_data=binary)
        options = {"intervals": True, "binary_data_output": binary}
        answer = await client.infer(
            url, InferRequest("turbine", [features], parameters=options), "turbine"
        )
        found[f"binary {binary}"] = {each.name: each.as_numpy().tolist() for each in answer.outputs}
    await client.close()
    print(json.dumps(found))


asyncio.run(main(sys.argv[1], np.array(json.loads(sys.argv[2]))))
