"""Small simulations on the bundled examples, planned and run by the code that a DAG uses."""

from dataclasses import replace

from cotenant.common.tables.table import InputFile
from cotenant.planning.behaviour import Behaviour, Sharing
from cotenant.planning.params import SweepRequest, find_input
from cotenant.planning.simulations import Sources, plan_sweep
from cotenant.planning.sweep import run_cases

PLACE = {"policy": ["bestfit", "fgd"], "repeats": 2}
BURST = {"total_jobs": 2000, "warmup_jobs": 100, "cluster_size": [4], "arrival_rate": [4]}
BURST |= {"waiting_policy": ["zero", "linear_cost-0.1", "constant-1"], "loop": [0, 1]}


def planned(dag_id, given, run_ids=(), device_kind="gpu"):
    """Return a planned simulation and its sweep.

    In every mode but `ideal`, two tenants share a GPU with a slowdown of 1.5. `run_ids` are
    recorded as the runs that measured this.
    """

    def read(param, name):
        return InputFile(name, find_input(param, name, []).read_bytes())

    def behaviours(modes, _):
        sharing = Sharing(tenants=2, share_milli=500, slowdown=1.5)
        fields = {
            "sharings": [sharing],
            "run_ids": [*map(str, run_ids)],
            "device_kind": device_kind,
        }
        return {mode: Behaviour(mode=mode, **fields) for mode in modes}

    return plan_sweep(SweepRequest.parse(dag_id, given), Sources(read, None, behaviours))


def simulated(dag_id, given, **measured):
    """Plan a simulation, run all its cases in this process, and return it with the outcomes."""
    simulation, sweep = planned(dag_id, given, **measured)
    return replace(simulation, outcomes=list(run_cases(sweep, range(len(sweep.cases)))))


def untimed(figures):
    """Return a case's metrics without the simulator's speed, which varies from run to run."""
    return {name: value for name, value in figures.items() if name != "jobs_per_s"}


def figures_in_process(dag_id, given):
    return [untimed(each.figures) for each in simulated(dag_id, given).outcomes]


def stored_figures(stack, dag_run_id):
    query = """
        SELECT figures FROM results.simulation_cases JOIN results.simulations USING (simulation_id)
        WHERE dag_run_id = %s AND status = 'succeeded' ORDER BY case_number"""
    return [untimed(row["figures"]) for row in stack.rows(query, dag_run_id)]
