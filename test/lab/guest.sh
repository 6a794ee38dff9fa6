# shellcheck shell=bash
# A virtual machine that stands for a cloud image: Debian with its own cloud-init, and nothing set up for the tests.

guest_root=$cache/guest
# What Debian's genericcloud image boots, sets up its network and takes logins with.
guest_packages=(systemd-sysv udev dbus kmod cloud-init netplan.io systemd-resolved dhcpcd-base iproute2 openssh-server sudo curl)

guest_installed() { [[ -e $guest_root.whole ]] && has_packages "$guest_root" "${guest_packages[@]}"; }

install_guest_packages() {
  local root=$guest_root
  rm -f "$root.whole"
  fill_root "${guest_packages[@]}"
  in_root apt-get clean
  # An image leaves these to each machine's first boot.
  rm -f "$root"/etc/ssh/ssh_host_*
  : >"$root/etc/machine-id"
  echo localhost >"$root/etc/hostname"
  ln -sf ../run/systemd/resolve/stub-resolv.conf "$root/etc/resolv.conf"
  touch "$root.whole"
}

install_guest() { install_once guest guest_installed _install_guest_packages; }

# boot_guest BRIDGE MAC FOLDER: runs until it is killed. The product's name is how cloud-init knows where to ask.
boot_guest() {
  local share=security_model=none,readonly=on,multidevs=remap
  [[ /usr/bin -ef $root/usr/bin ]] || die "boot-guest runs only within 'lab exec'"
  ip tuntap add vnet0 mode tap
  ip link set vnet0 up master "$1"
  pack_initrd "$3/files" first_guest_process >"$3/initrd"
  exec qemu-system-x86_64 -accel tcg -m 1024 -nodefaults -display none -no-reboot -serial "file:$3/console.log" \
    -smbios 'type=1,product=OpenStack Nova' -kernel "$kernel/vmlinuz" -initrd "$3/initrd" \
    -append 'console=ttyS0 loglevel=5 panic=-1 mitigations=off no_timer_check cryptomgr.notests' \
    -virtfs "local,path=$guest_root,mount_tag=root,$share" -virtfs "local,path=$kernel/usr/lib/modules,mount_tag=modules,$share" \
    -netdev tap,id=net,ifname=vnet0,script=no,downscript=no -device "virtio-net-pci,netdev=net,mac=$2,romfile="
}

first_guest_process() {
  mkdir -p /new/usr/lib/modules
  mount -t 9p -o ro,cache=loose,msize=512000 modules /new/usr/lib/modules
  mount -t devtmpfs devtmpfs /new/dev
  exec switch_root /new /sbin/init
}
