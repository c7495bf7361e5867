"""The errors that the package raises on purpose."""


class MobileLLMError(Exception):
    """A refusal. Its message is one or two lines: the cause, then the next step."""


class DeviceError(MobileLLMError):
    """A device failed: a build was refused, a launch was lost, or the results were not finite."""
