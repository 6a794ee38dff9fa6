package metadata

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"

	"github.com/vishvananda/netlink"

	"netagent/internal/addr"
	guestmetadata "netagent/pkg/guest/metadata"
	"netagent/pkg/guest/monitor"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/neutron"
)

// Instances describes machines in the place of Nova.
type Instances interface {
	neutron.MetadataServer
	// Instance describes the machine behind a port.
	Instance(port neutron.Port) Instance
}

var errImpostor = errors.New("it does not come from the port's MAC")

// askInstances leaves to upstream the ports that have no Login, if there is a Nova.
func (s *Service) askInstances(upstream monitor.AskFunc) monitor.AskFunc {
	return func(ctx context.Context, asked *guestmetadata.Request, lookedUp func()) guestmetadata.Response {
		port, err := s.findPort(ctx, asked.Origin, asked.Source)
		switch instance := s.options.Instances.Instance(port); {
		case err != nil:
			return refusal(http.StatusServiceUnavailable, guestmetadata.LookupFailed)
		case instance.Empty() && !s.options.Nova.Absent:
			return upstream(ctx, asked, lookedUp)
		case port.ID == "":
			return refusal(http.StatusNotFound, guestmetadata.UnknownGuest)
		default:
			return s.answerLocally(ctx, asked, port, instance)
		}
	}
}

// answerLocally has no port security to rely on, so it makes sure of the sender as far as the kernel can tell.
func (s *Service) answerLocally(ctx context.Context, asked *guestmetadata.Request, port neutron.Port, instance Instance) guestmetadata.Response {
	err := s.checkSender(ctx, asked, port)
	s.senderFault.Note(err, "source", asked.Source, "port", port.ID, "mac", port.MAC)
	if errors.Is(err, errImpostor) {
		return refusal(http.StatusNotFound, guestmetadata.UnknownGuest)
	} else if err != nil {
		return refusal(http.StatusServiceUnavailable, guestmetadata.LookupFailed)
	}
	if asked.Method != http.MethodGet && asked.Method != http.MethodHead {
		return refusal(http.StatusMethodNotAllowed, guestmetadata.BadRequest)
	}
	target, _ := asked.URL() // the monitor has checked it
	contentType, body, found := instance.document(target.Path)
	if !found {
		return refusal(http.StatusNotFound, guestmetadata.Answered)
	}
	return guestmetadata.Response{
		Status: http.StatusOK, Result: guestmetadata.Answered, Body: io.NopCloser(bytes.NewReader(body)),
		Header: http.Header{"Content-Type": {contentType}, "Content-Length": {strconv.Itoa(len(body))}},
	}
}

// checkSender wants the port's MAC at both ends: on the frame that opened the connection, and in the neighbour entry by
// which the answer will leave.
func (s *Service) checkSender(ctx context.Context, asked *guestmetadata.Request, port neutron.Port) error {
	if asked.SourceMAC != nil && *asked.SourceMAC != port.MAC {
		return errImpostor
	}
	_, ns := placeOf(asked.Origin)
	kernel, err := namespace.Netlink(ns)
	if err != nil {
		return err
	}
	defer kernel.Close()
	neighbours, err := namespace.WholeDump(func() ([]netlink.Neigh, error) { return kernel.NeighList(0, netlink.FAMILY_ALL) })
	if err != nil {
		return fmt.Errorf("list the neighbours in %s: %w", ns, err)
	}
	neighbours = slices.DeleteFunc(neighbours, func(n netlink.Neigh) bool {
		return addr.FromIP(n.IP) != asked.Source || len(n.HardwareAddr) == 0
	})
	hasOtherMAC := func(n netlink.Neigh) bool { return !bytes.Equal(n.HardwareAddr, port.MAC[:]) }
	if len(neighbours) == 0 || slices.ContainsFunc(neighbours, hasOtherMAC) {
		return errImpostor
	}
	if asked.Router == "" || !asked.Source.IsLinkLocalUnicast() {
		return nil
	}
	// A link-local address, unlike any other, is answered on whichever of the router's networks it is used.
	own, err := s.options.Instances.Ports(ctx, neutron.PortFilter{DeviceID: string(asked.Router), NetworkIDs: []neutron.ID{port.NetworkID}})
	if err != nil {
		return err
	}
	for _, neighbour := range neighbours {
		link, err := kernel.LinkByIndex(neighbour.LinkIndex)
		if err != nil {
			return err
		}
		if !slices.ContainsFunc(own, func(p neutron.Port) bool { return p.ID.Device("qr-") == link.Attrs().Name }) {
			return errImpostor
		}
	}
	return nil
}
