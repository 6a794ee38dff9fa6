# shellcheck shell=bash
# LAB_DATAPATH=kernel: the hosts, the fabric and the command run in a virtual machine, under Debian's kernel.
# It is emulated in software, so Neutron's own programs stay outside, the L2 agents too. Its one network card is on
# the management network.

# Stands for the controller in there, and so is where tests put Nova.
vm_address=198.51.100.2

emulated() { [[ $LAB_DATAPATH == kernel ]]; }

# emulate COMMAND...: boots the machine, runs the command in it, and returns its exit code.
emulate() {
  local dir=$LAB_DIR/vm log=$LAB_DIR/log share=security_model=none,multidevs=remap host qemu
  mkdir "$dir"
  pack_initrd "$dir/files" first_process "$kernel" "$LAB_DIR" >"$dir/initrd"
  {
    declare -p PATH "${!LAB@}" "${!NETAGENT@}"
    printf 'cd %q && %s </dev/null >>%q 2>&1\n' "$PWD" "${self@Q} _boot_vm ${*@Q}" "$log/vm.log"
    printf 'echo $? >%q\n' "$log/vm.status"
  } >"$dir/job"
  ip tuntap add vm mode tap
  ip link set vm up master mgmt
  : >"$log/vm.log"
  # When the job ends, the kernel panics, and that ends qemu.
  spawn qemu qemu-system-x86_64 -accel tcg -m 2048 -nodefaults -display none -no-reboot -serial "file:$log/kernel.log" \
    -kernel "$kernel/vmlinuz" -initrd "$dir/initrd" \
    -append 'console=ttyS0 loglevel=5 panic=-1 mitigations=off net.ifnames=0 no_timer_check cryptomgr.notests' \
    -virtfs "local,path=/,mount_tag=root,readonly=on,$share" -virtfs "local,path=$log,mount_tag=log,$share" \
    -netdev tap,id=mgmt,ifname=vm,script=no,downscript=no -device virtio-net-pci,netdev=mgmt,romfile=
  qemu=$(pid_of qemu)
  for host in "$LAB_DIR"/host[1-3]; do start_remote_l2_agent "${host##*/}" >>"$log/lab.log" 2>&1 & done
  tail -n +1 -f --pid="$qemu" "$log/vm.log"
  if [[ ! -s $log/vm.status ]]; then
    tail -n 40 "$log/qemu.log" "$log/kernel.log" >&2
    die "the virtual machine died before the command ended"
  fi
  return "$(<"$log/vm.status")"
}

# start_remote_l2_agent HOST
start_remote_l2_agent() {
  local dir=$LAB_DIR/$1 n=${1#host}
  local database=tcp:$controller$n:6640
  cat >"$dir/remote.ini" <<CONF
[ovs]
datapath_type = system
ovsdb_connection = $database
ovsdb_timeout = 120
of_listen_address = $controller
of_listen_port = 663$n
CONF
  mkdir "$dir/bin"
  printf '#!/bin/sh\nexec /usr/bin/ovs-vsctl --db=%s "$@"\n' "$database" >"$dir/bin/ovs-vsctl"
  chmod +x "$dir/bin/ovs-vsctl"
  await 600 "the switch of $1" ovs-vsctl --db="$database" --timeout=30 br-exists br-int
  spawn "$1-l2" env PATH="$dir/bin:$PATH" neutron-openvswitch-agent --config-file "$dir/neutron.conf" \
    --config-file "$dir/l2_agent.ini" --config-file "$dir/remote.ini"
}

# boot_vm COMMAND...: in the virtual machine.
boot_vm() {
  local host n
  modprobe openvswitch
  start_management $vm_address 02:00:00:00:00:02
  ip link set eth0 up master mgmt
  start_fabric
  for host in "$LAB_DIR"/host[1-3]; do
    n=${host##*host}
    start_host "$n"
    on "host$n" ovs-vsctl --id=@manager create manager target="\"ptcp:6640:$controller$n\"" inactivity_probe=0 \
      -- add open_vswitch . manager_options @manager >/dev/null
  done
  for host in "$LAB_DIR"/host[1-3]; do await 600 "the L2 agent of ${host##*/}" l2_agent_alive "${host##*/}"; done
  echo "lab: Linux $(uname -r) is up after $(cut -d. -f1 /proc/uptime) s" >&2
  exec "$@"
}
