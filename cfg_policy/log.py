"""Messages for the user. They go to standard output, unless the logger 'cfg_policy' is set otherwise."""

import logging

from tqdm import tqdm


class _BesideProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record))


log = logging.getLogger("cfg_policy")
if not log.handlers:
    log.addHandler(_BesideProgressBars())
    log.setLevel(log.level or logging.INFO)
    log.propagate = False
