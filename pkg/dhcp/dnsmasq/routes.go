package dnsmasq

import (
	"fmt"
	"slices"
	"strings"

	"netagent/pkg/guest/model"
)

// dnsmasq never sends an option in pieces, and leaves out one that finds no room. So it is given the routes that fit
// an option and, for clients that take replies of 576 bytes only, those that fit such a reply.

const (
	maxOptionValue = 255
	tagSmallReply  = "small-reply"
)

// smallReplyFlags set tagSmallReply. A process that a stock agent started lacks them, and treats all clients alike.
var smallReplyFlags = []string{
	"--dhcp-match=set:max-size,57",
	"--tag-if=set:" + tagSmallReply + ",tag:!max-size",
	"--dhcp-match=set:" + tagSmallReply + ",57,02:40",
}

// smallReplyRoom is what a small reply leaves for the routes, the domain and the host name. Of its 308 bytes of
// options, these go to others first: the message type (3), the server id, three times, mask, broadcast address, router
// and dnsmasq itself as resolver (6 each), the MTU (4), overload and end (4), and the three options' own heads (6).
const smallReplyRoom = 308 - 3 - 8*6 - 4 - 4 - 6

// subnetOptions returns the options of each of the network's subnets as dnsmasq can send them, and notes on the routes
// that are left out.
func subnetOptions(network *model.Network, hosts []*model.Host) (options [][]model.Option, skipped []string) {
	var longest map[*model.Subnet]int
	options = make([][]model.Option, len(network.Subnets))
	for i := range network.Subnets {
		subnet := &network.Subnets[i]
		for _, option := range subnet.Options {
			routes, isRoutes := option.Routes()
			room := smallReplyRoom - len(network.Settings.Domain)
			if _, rest := routes.Cut(room - maxHostname); !isRoutes || rest.Len() == 0 {
				options[i] = append(options[i], option)
				continue
			}
			if longest == nil {
				longest = longestHostnames(network, hosts)
			}
			most, lost := routes.Cut(maxOptionValue)
			if lost.Len() > 0 {
				option = option.WithRoutes(most)
			}
			options[i] = append(options[i], option)
			few, lostIfSmall := routes.Cut(max(room-longest[subnet], routes.EssentialSize()))
			if lostIfSmall.Len() == 0 {
				continue
			}
			small := option.WithRoutes(few)
			small.Conditions = append(slices.Clone(option.Conditions), model.Condition{Tag: tagSmallReply})
			options[i] = append(options[i], small)
			if option.Code == model.CodeRoutes {
				skipped = append(skipped, fmt.Sprintf("subnet-%s: of %d routes, dnsmasq can send %d, and %d to a client that takes small replies only",
					subnet.ID, routes.Len(), most.Len(), few.Len()))
			}
		}
	}
	return options, skipped
}

const maxHostname = 63

func longestHostnames(network *model.Network, hosts []*model.Host) map[*model.Subnet]int {
	longest := map[*model.Subnet]int{}
	for _, host := range hosts {
		if !host.Guest() {
			continue
		}
		for _, address := range host.Addresses {
			hostname, _, _ := strings.Cut(network.NameOf(address).FQDN, ".")
			subnet := network.SubnetOf(address)
			longest[subnet] = max(longest[subnet], len(hostname))
		}
	}
	return longest
}
