package dhcp

import (
	"bytes"
	"encoding/binary"
	"math"
	"net/netip"
	"slices"
	"strings"

	"github.com/insomniacslk/dhcp/dhcpv4"

	"netagent/pkg/guest/model"
)

// The flags of the client FQDN option (RFC 4702 and 4704).
const (
	fqdnServerUpdates = 1
	fqdnOverridden    = 2
	fqdnLabels4       = 4
)

// fqdnFlags tells the client that the server keeps its name, whatever it asked for.
func fqdnFlags(asked byte) byte {
	if asked&fqdnServerUpdates == 0 {
		return fqdnServerUpdates | fqdnOverridden
	}
	return fqdnServerUpdates
}

// description4 writes the configuration of one client.
type description4 struct {
	audience
	request *request4
	self    netip.Addr
	// hostname is empty for an address that is not the port's.
	hostname string
	// A client that ends its own strings with a zero expects ours to.
	terminate bool
	done      [math.MaxUint8 + 1]bool
}

// describe adds times, boot fields and options, the essential ones first and then in the client's order of wishes.
// Routes come last, since they can fill any room, and can be shortened.
func (x *exchange4) describe(w *writer4, subnet *model.Subnet, address *model.Address, self netip.Addr) {
	d := description4{request: &x.request4, self: self, audience: audience{network: x.Network, host: x.host, subnet: subnet}}
	_, d.ipxe = x.options[optIPXE]
	d.ipxe6 = bytes.Contains(x.options[optUserClass], []byte("iPXE"))
	d.terminate = bytes.HasSuffix(x.options[optHostname], []byte{0})
	if address != nil {
		d.hostname, _, _ = strings.Cut(x.Network.NameOf(*address).FQDN, ".")
	}
	for _, code := range []byte{model.CodeRenewalTime, model.CodeRebindingTime, model.CodeNextServer} {
		d.done[code] = true
	}

	d.putBootFields(w)
	if x.kind != dhcpv4.MessageTypeInform && x.kind != dhcpv4.MessageTypeNone {
		d.putTimes(w, x.leaseSeconds())
	}
	if selected := address4(x.options[optSubnetSelect]); selected.IsValid() && x.relay != nil {
		w.putAddress(optSubnetSelect, selected)
	}
	d.put(w, optNetmask)
	d.put(w, optBroadcast)
	if len(x.Network.Options) > 0 && d.find(model.CodeMTU) == &x.Network.Options[0] {
		d.put(w, model.CodeMTU)
	}
	wishes := d.wishes()
	if slices.Contains(wishes, model.CodeRouter) {
		d.put(w, model.CodeRouter)
	}
	routes := d.reserveRoutes(w, wishes)
	x.returnClientID(w)
	for _, code := range wishes {
		d.put(w, code)
	}
	// A name that is too long for the header is better sent unasked than cut short.
	d.put(w, model.CodeBootFile)
	d.put(w, model.CodeTFTPServer)
	d.putFQDN(w)
	for _, option := range routes {
		putReservedRoutes(w, option)
	}
}

func (d *description4) wishes() []byte {
	wishes, listed := d.request.options[optRequestList]
	if !listed {
		for _, code := range d.codes(model.CodeRouter, model.CodeDNSServer, optHostname, optDomain) {
			wishes = append(wishes, byte(code))
		}
	}
	return wishes
}

// reserveRoutes keeps room for the essential routes of each option that it returns.
func (d *description4) reserveRoutes(w *writer4, wishes []byte) (options []*model.Option) {
	for _, code := range []byte{model.CodeRoutes, model.CodeRoutesMicrosoft} {
		option := d.find(uint16(code))
		if option == nil || !slices.Contains(wishes, code) {
			continue
		}
		if routes, isRoutes := option.Routes(); isRoutes {
			d.done[code] = true
			w.reserved += optionHead + routes.EssentialSize()
			options = append(options, option)
		}
	}
	return options
}

func putReservedRoutes(w *writer4, option *model.Option) {
	routes, _ := option.Routes()
	w.reserved -= optionHead + routes.EssentialSize()
	if _, rest := routes.Cut(w.room(0)); rest.Len() > 0 {
		w.putRoutes(byte(option.Code), routes)
		return
	}
	// Uncut, the routes keep the order that they were given in.
	var scratch [maxOptionLength]byte
	w.put(byte(option.Code), option.AppendWire(scratch[:0], model.Self{}))
}

// putBootFields fills the header for boot ROMs, which do not ask for options 66 and 67.
func (d *description4) putBootFields(w *writer4) {
	w.setAddress(atNextServer, d.self)
	if option := d.find(model.CodeNextServer); option != nil {
		w.setAddress(atNextServer, address4(option.AppendWire(nil, model.Self{Address: netip.IPv4Unspecified()})[:4]))
	}
	wishes := d.request.options[optRequestList]
	fill := func(area int, code byte) {
		if option := d.find(uint16(code)); option != nil && bytes.IndexByte(wishes, code) < 0 {
			d.done[code] = w.setText(area, option.AppendWire(nil, model.Self{}))
		}
	}
	fill(overloadFile, model.CodeBootFile)
	fill(overloadServerName, model.CodeTFTPServer)
}

func (d *description4) putTimes(w *writer4, lease uint32) {
	if asked := d.request.options[optLeaseTime]; len(asked) == 4 {
		lease = min(lease, max(binary.BigEndian.Uint32(asked), minLease))
	}
	w.putNumber(optLeaseTime, lease)
	if lease == infinite {
		return
	}
	timer := func(code uint16, eighths uint64) uint32 {
		if option := d.find(code); option != nil {
			if set := binary.BigEndian.Uint32(option.AppendWire(nil, model.Self{})); set > 2 && set < lease {
				return set
			}
		}
		return uint32(uint64(lease) * eighths / 8)
	}
	rebinding := timer(model.CodeRebindingTime, 7)
	w.putNumber(model.CodeRenewalTime, min(timer(model.CodeRenewalTime, 4), rebinding-1))
	w.putNumber(model.CodeRebindingTime, rebinding)
}

func (d *description4) put(w *writer4, code byte) {
	if d.done[code] {
		return
	}
	d.done[code] = true
	var scratch [maxOptionLength + 1]byte
	data, text := scratch[:0], false
	mask := ^uint32(math.MaxUint32 >> d.subnet.CIDR.Bits())
	switch option := d.find(uint16(code)); {
	case option != nil:
		data, text = option.AppendWire(data, model.Self{Address: d.self}), option.IsText()
	case code == optNetmask:
		data = binary.BigEndian.AppendUint32(data, mask)
	case code == optBroadcast:
		network := d.subnet.CIDR.Addr().As4()
		data = binary.BigEndian.AppendUint32(data, binary.BigEndian.Uint32(network[:])|^mask)
	case code == model.CodeDNSServer:
		data = append(data, d.self.AsSlice()...)
	case code == optHostname:
		data, text = append(data, d.hostname...), true
	case code == optDomain:
		data, text = append(data, d.network.Settings.Domain...), true
	}
	if len(data) == 0 {
		return
	}
	// Some boot ROMs read past the end of a name that has no zero.
	if text && len(data) < maxOptionLength && (d.terminate || code == model.CodeBootFile || code == model.CodeTFTPServer) {
		data = append(data, 0)
	}
	w.put(code, data)
}

func (d *description4) putFQDN(w *writer4) {
	const unusedCode = 255 // RFC 4702, section 2.2
	asked := d.request.options[optFQDN]
	if len(asked) < 3 || d.hostname == "" {
		return
	}
	name := strings.TrimSuffix(d.hostname+"."+d.network.Settings.Domain, ".")
	data := []byte{fqdnFlags(asked[0]) | asked[0]&fqdnLabels4, unusedCode, unusedCode}
	if asked[0]&fqdnLabels4 == 0 {
		data = append(data, name...)
	} else {
		data = appendFQDN(data, name)
	}
	w.put(optFQDN, data)
}

// appendFQDN leaves the root's label off a name without a domain, which marks it as partial.
func appendFQDN(data []byte, name string) []byte {
	data = model.AppendName(data, name)
	if !strings.Contains(name, ".") {
		return data[:len(data)-1]
	}
	return data
}
