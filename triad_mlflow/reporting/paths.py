"""The files of a run that are linked to or read back: their names, and their paths in it."""

FOLDER = "triad"
REPORT, SUMMARY = "report.html", "summary.json"
TRENDS, TRENDS_SUMMARY = "monitor.html", "monitor.json"
POLICY = "policy.yaml"

REPORT_PATH, SUMMARY_PATH = f"{FOLDER}/{REPORT}", f"{FOLDER}/{SUMMARY}"
TRENDS_PATH, TRENDS_SUMMARY_PATH = f"{FOLDER}/{TRENDS}", f"{FOLDER}/{TRENDS_SUMMARY}"
POLICY_PATH = f"{FOLDER}/{POLICY}"
