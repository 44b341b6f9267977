"""The report as JUnit XML, with one suite for each target."""

import re
from xml.etree import ElementTree

from .._report import Report, grouped
from .text import describe

_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
#: Every fault is a failure, but Jenkins refuses a suite that does not count its errors.
_COUNTS = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def render(report: Report) -> str:
    root = ElementTree.Element("testsuites", name=report.command, time=str(report.seconds))
    for target, results in grouped(report.ours, lambda result: result.target).items():
        suite = ElementTree.SubElement(root, "testsuite", name=target)
        for result in results:
            name = f"{result.function}[{result.dtype}, {result.inputs}: {result.problem}]"
            case = ElementTree.SubElement(suite, "testcase", classname=target, name=name)
            if result.status != "passed":
                tag = "failure" if result.status == "failed" else "skipped"
                ElementTree.SubElement(case, tag, message=result.reason).text = describe(result)
    for target, reason in report.targets.items():
        if reason:
            suite = ElementTree.SubElement(root, "testsuite", name=target)
            case = ElementTree.SubElement(suite, "testcase", classname=target, name="all")
            ElementTree.SubElement(case, "skipped", message=reason)
    for element in (root, *root):
        for count, tag in _COUNTS.items():
            element.set(count, str(len(element.findall(f".//{tag}"))))
    ElementTree.indent(root)
    return _NOT_IN_XML.sub("", ElementTree.tostring(root, "unicode", xml_declaration=True)) + "\n"
