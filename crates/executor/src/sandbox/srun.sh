#!/bin/sh
# Stands in for Slurm's srun in a batch script: it starts this machine's share of the tasks.
tasks=${SLURM_NTASKS:-1} nodes=${SLURM_NNODES:-1} node=${SLURM_NODEID:-0} each=
while [ $# -gt 0 ]; do
    option=$1
    case $option in
        --) shift; break ;;
        --*=*) value=${option#*=} option=${option%%=*} ;;
        -[nNc]?*) value=${option#-?} option=${option%"$value"} ;;
        -[nNcJ] | --ntasks | --nodes | --ntasks-per-node | --cpus-per-task | --job-name | --mpi | --cpu-bind)
            shift; value=$1 ;;
        -*) ;;
        *) break ;;
    esac
    case $option in
        -n | --ntasks) tasks=$value ;;
        -N | --nodes) nodes=$value ;;
        --ntasks-per-node) each=$value ;;
        -[cJKluv] | --cpus-per-task | --job-name | --cpu[-_]bind | --mem | --mem-per-cpu | --hint | --mpi) ;;
        --label | --unbuffered | --verbose | --exclusive | --exact | --overlap | --kill-on-bad-exit) ;;
        *) echo "srun: gridlore cannot honour $option" >&2; exit 2 ;;
    esac
    shift
done
[ -n "$each" ] && tasks=$((each * nodes))
[ "$node" -lt "$nodes" ] || exit 0
# Tasks go to machines in blocks, and the first machines take what is left over.
each=$((tasks / nodes)) spare=$((tasks % nodes))
here=$((each + (node < spare))) first=$((each * node + (node < spare ? node : spare)))
export SLURM_NTASKS="$tasks" SLURM_NPROCS="$tasks"
[ "$here" = 1 ] && SLURM_PROCID=$first SLURM_LOCALID=0 exec "$@"
started=0 children='' worst=0
while [ "$started" -lt "$here" ]; do
    SLURM_PROCID=$((first + started)) SLURM_LOCALID=$started "$@" &
    children="$children $!" started=$((started + 1))
done
for child in $children; do
    wait "$child"
    status=$?
    [ "$status" -gt "$worst" ] && worst=$status
done
exit "$worst"
