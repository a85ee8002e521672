"""Stand-ins for the two control planes. Their jobs read real stores and call a real container."""

import base64
import fnmatch
import json
import random
import re
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qs, urlsplit

from tests.support.endpoints import Endpoint, Reply, aws_error, google_error

NAME_IN_USE = Reply(400, {"__type": "ResourceInUse", "Message": "Job name must be unique."})


def echo(body, content_type):
    """Like most containers, it fails a whole request for one bad record."""
    if b'"raise"' in body:
        return 500, b"ValueError: why"
    if b'"instances"' in body:
        return 200, json.dumps({"predictions": json.loads(body)["instances"]}).encode()
    return 200, body if "lines" in content_type else json.dumps(json.loads(body), indent=1).encode()


def at(url):
    """A container, as a function from a body and its type to a status and a body."""

    def container(body, content_type):
        request = urllib.request.Request(url, body, {"Content-Type": content_type})
        try:
            with urllib.request.urlopen(request, timeout=300) as reply:
                return reply.status, reply.read()
        except urllib.error.HTTPError as error:
            return error.code, error.read()

    return container


class _Service(Endpoint):
    """`hook(step)` is called at "request", "created" and "running". A Reply is sent in place of
    the usual one. `ending` forces a state on the jobs, which then do `share` of their work.
    """

    def __init__(self, bucket, container=echo):
        super().__init__()
        self.bucket, self.container = bucket, container
        self.jobs, self.hook = {}, lambda step: None
        self.ending, self.share = None, 1
        self.shuffle = random.Random(0).shuffle

    def key(self, uri):
        assert uri.startswith(self.bucket.uri + "/")
        return uri.removeprefix(self.bucket.uri + "/")

    def start(self, job):
        def work():
            self.hook("running")
            self.run(job)

        threading.Thread(target=work, daemon=True).start()

    @property
    def staged(self):
        return [key for key in self.bucket.keys() if key.startswith("staging/")]  # noqa: SIM118


class Transform(_Service):
    """Hosts one model, `model`. `output_name` is the layout of a job's output."""

    description = {}  # noqa: RUF012
    output_name = staticmethod("{}.out".format)

    @property
    def backend(self):
        place = {"staging": f"{self.bucket.uri}/staging", "endpoint_url": self.url}
        return {"type": "sagemaker-batch", "model": "model", **place}

    def respond(self, request):
        action, given = request.headers["X-Amz-Target"].partition(".")[2], request.json
        if given.get("ModelName", "model") != "model":
            return aws_error(400, "ValidationException", "Could not find model.")
        if action == "DescribeModel":
            return Reply(200, given | self.description)
        name = given["TransformJobName"]
        if action == "DescribeTransformJob":
            missing = aws_error(400, "ValidationException", "Could not find requested job.")
            return Reply(200, self.jobs[name]) if name in self.jobs else missing
        assert re.fullmatch(r"[a-zA-Z0-9](-*[a-zA-Z0-9]){0,62}", name)
        assert len(name) <= 63
        if reply := self.hook("request"):
            return reply
        if name in self.jobs:
            return NAME_IN_USE
        self.jobs[name] = {**given, "TransformJobStatus": "InProgress"}
        self.start(self.jobs[name])
        return self.hook("created") or Reply(200, {"TransformJobArn": f"arn:{name}"})

    def run(self, job):
        given, output = job["TransformInput"], job["TransformOutput"]
        head, *names = json.loads(
            self.bucket.get(self.key(given["DataSource"]["S3DataSource"]["S3Uri"]))
        )
        self.shuffle(names)

        def transform(name):
            """One bad record loses its whole file."""
            records = [self.bucket.get(self.key(head["prefix"] + name))]
            if given["SplitType"] == "Line":
                lines, size = (
                    records[0].splitlines(True),
                    50 if "Multi" in job["BatchStrategy"] else 1,
                )
                records = [b"".join(lines[n : n + size]) for n in range(0, len(lines), size)]
            written = b""
            for record in records:
                status, body = self.container(record, given["ContentType"])
                if status != 200:
                    return False
                written += body + b"\n" * (output["AssembleWith"] == "Line")
            self.bucket.put(self.key(output["S3OutputPath"] + self.output_name(name)), written)
            return True

        with ThreadPoolExecutor(4) as pool:
            whole = all(list(pool.map(transform, names[: int(len(names) * self.share)])))
        state, reason = self.ending or ("Completed" if whole else "Failed", "ClientError: See logs")
        job.update({"FailureReason": reason} if state == "Failed" else {}, TransformJobStatus=state)


class Prediction(_Service):
    """`named_errors` chooses the API reference's files over a custom container's."""

    PARENT = "projects/lab/locations/europe-west4"

    def __init__(self, bucket, container=echo):
        super().__init__(bucket, container)
        self.pipelines, self.named_errors, self.listing = {}, False, None

    @property
    def backend(self):
        place = {"staging": f"{self.bucket.uri}/staging", "endpoint_url": self.url}
        return {"type": "vertex-batch", "model": f"{self.PARENT}/models/9", **place}

    def respond(self, request):
        url = urlsplit(request.path)
        name, query = url.path.removeprefix("/v1/"), parse_qs(url.query)
        if request.method == "GET" and name.endswith("/batchPredictionJobs"):
            label, _, value = query["filter"][0].removeprefix("labels.").partition("=")
            jobs = [job for job in list(self.jobs.values()) if job["labels"].get(label) == value]
            return self.listing or Reply(200, {"batchPredictionJobs": jobs})
        if request.method == "GET":
            found = (self.jobs | self.pipelines).get(name)
            return Reply(200, found) if found else google_error(404, "NOT_FOUND")
        if reply := self.hook("request"):
            return reply
        if name.endswith("/pipelineJobs"):
            name += "/" + query["pipelineJobId"][0]
            if name in self.pipelines:
                return google_error(409, "ALREADY_EXISTS")
            job = self.pipelines[name] = {"name": name, "state": "PIPELINE_STATE_RUNNING"}
            self.create(self.launched(request.json))
        else:
            job = self.create(request.json)
        return self.hook("created") or Reply(200, job)

    def launched(self, pipeline):
        """The request that the component's launcher would make: its text, pasted together."""
        from google_cloud_pipeline_components.container.v1.gcp_launcher.utils import json_util

        spec, values = pipeline["pipelineSpec"], pipeline["runtimeConfig"]["parameterValues"]
        tasks = spec["root"]["dag"]["tasks"]
        arguments = {
            name: about.get("defaultValue")
            for name, about in spec["components"]["comp-model-batch-predict"]["inputDefinitions"][
                "parameters"
            ].items()
        }
        for name, source in tasks["model-batch-predict"]["inputs"]["parameters"].items():
            given = source.get("componentInputParameter")
            arguments[name] = values[given] if given else source["runtimeValue"]["constant"]
        words = spec["deploymentSpec"]["executors"]["exec-model-batch-predict"]["container"]["args"]
        model = tasks["model-get"]["inputs"]["parameters"]["model_name"]["runtimeValue"]["constant"]

        def pasted(piece):
            if isinstance(piece, dict) and "Concat" in piece:
                return "".join(map(pasted, piece["Concat"]))
            if isinstance(piece, dict):
                return pasted(piece["IfPresent"]["Then"])
            if piece.startswith(('{"Concat"', '{"IfPresent"')):
                return pasted(json.loads(piece))
            if name := re.fullmatch(r"\{\{\$\.inputs\.parameters\['(\w+)'\]\}\}", piece):
                value = arguments[name[1]]
                return value if isinstance(value, str) else json.dumps(value)
            return f"{self.PARENT}/models/{model}" if "resourceName" in piece else piece

        text = pasted(words[words.index("--payload") + 1])
        text = re.sub(r'_([a-z])(?=\w*" ?:)', lambda letter: letter[1].upper(), text)
        return json_util.recursive_remove_empty(json.loads(text))

    def create(self, given):
        assert given["model"] == f"{self.PARENT}/models/9"
        name = f"{self.PARENT}/batchPredictionJobs/{len(self.jobs)}"
        self.jobs[name] = {**given, "name": name, "state": "JOB_STATE_RUNNING"}
        self.start(self.jobs[name])
        return self.jobs[name]

    def instances(self, job):
        """What each output line echoes, and what the container gets."""
        given, key = job["inputConfig"], job.get("instanceConfig", {}).get("keyField")
        patterns, keys = list(map(self.key, given["gcsSource"]["uris"])), self.bucket.keys()
        for file in (name for pattern in patterns for name in fnmatch.filter(keys, pattern)):
            for line in self.bucket.get(file).decode().split("\n")[:-1]:
                if given["instancesFormat"] == "file-list":
                    data = base64.b64encode(self.bucket.get(self.key(line))).decode()
                    yield {"instance": line}, {"b64": data}
                else:
                    instance = json.loads(line)
                    yield {"key": instance.pop(key)} if key else {"instance": instance}, instance

    def run(self, job):
        every, size = (
            list(self.instances(job)),
            int(job["manualBatchTuningParameters"]["batchSize"]),
        )
        tried, results, errors = every[: int(len(every) * self.share)], [], []
        for batch in (tried[start : start + size] for start in range(0, len(tried), size)):
            body = {"instances": [instance for _, instance in batch]}
            body |= {"parameters": job["modelParameters"]} if job.get("modelParameters") else {}
            status, reply = self.container(json.dumps(body).encode(), "application/json")
            if status == 200:
                pairs = zip(batch, json.loads(reply)["predictions"], strict=True)
                results += [json.dumps({**echo, "prediction": one}) for (echo, _), one in pairs]
            elif self.named_errors:
                error = {"code": 3, "message": reply.decode()}
                errors += [json.dumps({**echo, "error": error}) for echo, _ in batch]
            else:
                errors.append(repr((f"Post request fails. Status {status}: {reply}", len(batch))))
        self.shuffle(results)
        folder = job["outputConfig"]["gcsDestination"]["outputUriPrefix"] + "/prediction-m-2026"
        files = {f"prediction.results-0000{n}-of-00004": results[n::3] for n in range(3)}
        files |= {"prediction.results-00003-of-00004": [], "prediction.errors_stats-00000": errors}
        if self.named_errors:
            files = {"predictions_0001.jsonl": results, "errors_0001.jsonl": errors}
        for name, lines in files.items():
            self.bucket.put(
                self.key(f"{folder}/{name}"), "".join(f"{one}\n" for one in lines).encode()
            )
        counts = {"successfulCount": len(results), "failedCount": len(tried) - len(results)}
        counts["incompleteCount"] = len(every) - len(tried)
        usual = "FAILED" if not results else "PARTIALLY_SUCCEEDED" if errors else "SUCCEEDED"
        state, reason = self.ending or (usual, "")
        job.update(
            outputInfo={"gcsOutputDirectory": folder},
            completionStats={name: str(count) for name, count in counts.items() if count},
            error={"message": reason},
            state=f"JOB_STATE_{state}",
        )
        for pipeline in self.pipelines.values():
            if pipeline["name"].endswith(job["displayName"]):
                pipeline["state"] = f"PIPELINE_STATE_{'FAILED' if errors else 'SUCCEEDED'}"
