"""A compiled classifier, and the loader that feeds it. Both serve every validation of a phase."""

from __future__ import annotations

from collections.abc import Iterator

from headrace.backends.device import Outputs
from headrace.backends.ipu import sdk
from headrace.backends.ipu.loader import IpuLoader
from headrace.backends.ipu.modules import for_inference
from headrace.backends.ipu.options import inference_options
from headrace.backends.ipu.rows import blank_chunk
from headrace.config.sections.execution import ExecutionSpec
from headrace.datasets.loading.stream import Stream
from headrace.models.classifier import Classifier


class Inference:
    def __init__(self, classifier: Classifier, spec: ExecutionSpec, stream: Stream) -> None:
        self._purpose = classifier.model, spec, stream.source, str(stream.plan)
        options = inference_options(spec)
        self.loader = IpuLoader(stream, spec, options, False, asynchronous=spec.workers != 0)
        images = blank_chunk(stream, self.loader.layout.rows).images
        module = for_inference(classifier, spec, images.shape[-1])
        self.executor = sdk.load().inferenceModel(module, options)
        self.executor.compile(images)

    def serves(self, classifier: Classifier, spec: ExecutionSpec, stream: Stream) -> bool:
        return self._purpose == (classifier.model, spec, stream.source, str(stream.plan))

    def classify(self, classifier: Classifier) -> Iterator[Outputs]:
        """Each instance makes each call, even one of only padding, or the others would hang."""
        self.executor.load_state_dict(classifier.state_dict())
        layout = self.loader.layout
        for position, images, labels, valid in self.loader.host_calls(0):
            parts = labels, valid, self.executor(images).float()
            for span, *own in zip(layout.spans(position), *(p.split(layout.share) for p in parts)):
                if span:
                    yield Outputs(span.start, *(tensor[: len(span)].clone() for tensor in own))

    def release(self) -> None:
        if self.executor.isAttachedToDevice():
            self.executor.detachFromDevice()
