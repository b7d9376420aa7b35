"""Names that commit effb8d6 stored, printed or accepted. A later release may add names, and never drops one."""

from dataclasses import fields

import pytest
import typer

from shufflefl_mq import Comparison, Result
from shufflefl_mq.cli.main import app
from shufflefl_mq.config.run_file import RunFile
from shufflefl_mq.deployment.renewal import RenewalResult
from shufflefl_mq.parties.analyzer.store import AnalyzerStore
from shufflefl_mq.parties.client.ledger.store import Ledger
from shufflefl_mq.parties.coshuffler.store import CoshufflerStore
from shufflefl_mq.parties.shuffler.store import ShufflerStore
from shufflefl_mq.privacy.plan import LevelPlan, Plan
from shufflefl_mq.simulation.result import LevelResult
from shufflefl_mq.simulation.site_results import SiteResult
from shufflefl_mq.sites.participant import DataSummary
from shufflefl_mq.storage.store import StoredField
from shufflefl_mq.verification.audit.attacks import AttackResult, AuditResult
from shufflefl_mq.verification.loadtest.driver import LoadResult

FORWARDING_KEYS = "version batch opened_at sealed sealed_at outstanding turnout last_voiding previous_link link"
STORED_KEYS = {
    Ledger: "format_1_digest data_names person site_model visited_at total_epsilon _trusts_shuffler",
    ShufflerStore: f"{FORWARDING_KEYS} made_digest",
    CoshufflerStore: f"{FORWARDING_KEYS} manifest_hash",
    AnalyzerStore: "version batch finish_asked budgets_spent last_voiding simulation holdout",
}
# The keys of `status --json` are checked on the released stores.
JSON_KEYS = {
    LoadResult: "sent applied dropped dropped_by_reason duplicates wiped lost double_counted overspent conflicts "
    "rounds seconds reports_per_second round_seconds report_bytes bytes_up bytes_down peak_rss_mib cpu_seconds "
    "kills faults",
    AttackResult: "seat name guesses true_positive_rate false_positive_rate epsilon",
    AuditResult: "claimed_epsilon measured_epsilon seats passed cohort reports trials games",
    Plan: "theta row_bytes batch_form batch_bytes noise_over_signal one_dishonest_outweighs advice levels",
    LevelPlan: "name epsilon shuffler_epsilon local_epsilon reader_epsilon signal noise_ratio per_value_epsilon "
    "release_sigma",
    DataSummary: "people rows newcomers departed spare_keys rows_without_target missing clamped",
    RenewalResult: "invitations revoked uninvited next_step",
    SiteResult: "name clients global_accuracy site_accuracy local_only_accuracy",
    Result: "metric global_accuracy personal_accuracy local_only_accuracy metrics personal_metrics "
    "local_only_metrics levels delta holds_against reports failed_turns seconds clipped_share signal_to_noise "
    "advice history model sites",
    LevelResult: "name epsilon clients personal_accuracy local_only_accuracy",
    Comparison: "metric delta rows",
}
RUN_FILE_KEYS = {
    "": "task data start_from clients cohort rounds",
    "table": "target numbers categories metric data person site",
    "privacy": "mechanism epsilon per_value_epsilon delta clip colluding sample release_epsilon top_b fill "
    "batch_form reports top_share cover trusted_shuffler",
    "training": "warm_start local_rounds inner_steps personal_learning_rate local_learning_rate lam batch_size "
    "final_steps final_learning_rate final_lam alone_steps alone_learning_rate",
    "optimiser": "name learning_rate momentum normalise average_last",
    "pacing": "round_seconds deadline_seconds min_reports max_staleness",
    "broker": "urls ca_file allow_plaintext host port tls",
}
FLAGS = {
    "simulate": "task clients cohort rounds epsilon config broker data device seed dir json",
    "compare": "task epsilon seeds methods clients cohort rounds config data device plot csv json",
    "plan": "cohort reports epsilon delta dimensions colluding task config invitation state json",
    "audit": "epsilon cohort trials json",
    "loadtest": "clients connections processes dimensions rounds cohort mechanism round-seconds training-seconds "
    "dropouts kills faults broker allow-plaintext dir json",
    "keygen": "state count json",
    "init": "config shuffler coshuffler analyzer dir json",
    "enroll": "state analyzer json",
    "revoke": "state json",
    "renew": "dir certificates host port url ca-file json",
    "shuffler": "state metrics",
    "coshuffler": "state metrics",
    "analyzer": "state task holdout metrics",
    "client": "data epsilon task state device trust-shuffler person total-epsilon skip-bad-data check once json",
    "up": "dir only demo task holdout data epsilon person total-epsilon skip-bad-data trust-shuffler metrics json",
    "down": "dir json",
    "status": "dir watch check json",
    "finish": "state json",
    "report": "dir out json",
    "export": "state out client person json",
    "personalise": "model data out person task device json",
}


@pytest.mark.parametrize("store_type", STORED_KEYS)
def test_store_reads_every_released_key(store_type):
    attributes = (value for base in store_type.__mro__ for value in vars(base).values())
    keys = {attribute.key for attribute in attributes if isinstance(attribute, StoredField)}
    assert keys >= {"final", "condition", "run", *STORED_KEYS[store_type].split()}


@pytest.mark.parametrize("result_type", JSON_KEYS)
def test_result_has_every_released_json_key(result_type):
    assert {field.name for field in fields(result_type)} >= set(JSON_KEYS[result_type].split())


@pytest.mark.parametrize("section", RUN_FILE_KEYS)
def test_run_file_accepts_every_released_key(section):
    assert set(RunFile._list_keys(section.split())) >= set(RUN_FILE_KEYS[section].split())


@pytest.mark.parametrize("command", FLAGS)
def test_command_accepts_every_released_flag(command):
    parameters = typer.main.get_command(app).commands[command].params
    flags = {flag for parameter in parameters for flag in parameter.opts}
    assert flags >= {f"--{flag}" for flag in FLAGS[command].split()}
