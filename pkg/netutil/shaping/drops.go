package shaping

import (
	"errors"
	"net/netip"
	"strings"

	"github.com/vishvananda/netlink"

	"netagent/pkg/netutil/namespace"
)

// Drops counts the packets that each address's limits have dropped, in both directions.
func Drops(handle *netlink.Handle, links []netlink.Link) (map[netip.Addr]uint64, error) {
	root := netlink.MakeHandle(limitMajor, 0)
	qdiscs, err := namespace.WholeDump(func() ([]netlink.Qdisc, error) { return handle.QdiscList(nil) })
	shaped := map[int]bool{}
	for _, qdisc := range qdiscs {
		if qdisc.Attrs().Handle == root {
			shaped[qdisc.Attrs().LinkIndex] = true
		}
	}
	drops := map[netip.Addr]uint64{}
	for _, link := range links {
		if !shaped[link.Attrs().Index] {
			continue
		}
		tree := htbTree{pass: &pass{handle: handle}, device: link, classes: map[uint32]*netlink.HtbClass{}}
		filters, treeErr := tree.observe()
		err = errors.Join(err, treeErr)
		for _, filter := range filters {
			u32, address := addressFilter(filter, strings.HasPrefix(link.Attrs().Name, ifbPrefix))
			if !address.IsValid() {
				continue
			}
			if class := tree.classes[u32.ClassId]; class != nil && class.Statistics != nil && class.Statistics.Queue != nil {
				drops[address] += uint64(class.Statistics.Queue.Drops)
			}
		}
	}
	return drops, err
}
