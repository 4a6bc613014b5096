#!/usr/bin/env bash
# Runs a command beside a one-node Slurm cluster, then stops the cluster:
#     scripts/local_slurm.sh .venv/bin/pytest -m slow tests/experiments/test_slurm.py
# Needs root, and Debian's slurmctld, slurmd, slurm-client, munge and iproute2.
# A job in the partition "urgent" pre-empts those in "main".
set -euo pipefail

if [ -z "${LOCAL_SLURM_ISOLATED:-}" ]; then
    # Slurm's daemons listen on every interface, so they get a network that has only loopback.
    LOCAL_SLURM_ISOLATED=1 exec unshare --net "$0" "$@"
fi
ip link set lo up
# Slurm's address lookups ignore 127.0.0.1 when they decide whether IPv4 is set up.
ip address add 127.0.0.2/8 dev lo

state=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null; wait; rm -rf "$state"' EXIT
chmod 755 "$state"
mkdir "$state/controller" "$state/node"
export SLURM_CONF=$state/slurm.conf
cat >"$SLURM_CONF" <<CONF
ClusterName=local
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$state/munge.socket
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/node
SlurmctldPidFile=$state/controller.pid
SlurmdPidFile=$state/node.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=5
NodeName=$(hostname -s) NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
CONF

mungekey --create --keyfile="$state/munge.key"
munged --foreground --force --key-file="$state/munge.key" --socket="$state/munge.socket" \
    --pid-file="$state/munge.pid" --seed-file="$state/munge.seed" 2>"$state/munge.log" &
sleep 1
slurmctld -D >"$state/controller.log" 2>&1 &
slurmd -D >"$state/node.log" 2>&1 &
for _ in $(seq 30); do
    if [ "$(sinfo --noheader --partition main --format %T 2>/dev/null)" = idle ]; then
        "$@"
        exit
    fi
    sleep 1
done
tail "$state"/*.log >&2
echo "Slurm did not start" >&2
exit 1
