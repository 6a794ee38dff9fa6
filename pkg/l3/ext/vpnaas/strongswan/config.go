package strongswan

import (
	"crypto/hmac"
	"crypto/sha256"
	"fmt"
	"net/netip"
	"strings"
	"time"

	"netagent/pkg/neutron"
)

// ownPrefix begins the name of each IKE configuration and key that netagent loads.
const ownPrefix = "ike_"

// longestMargin is how long before its end an SA is rekeyed, at the latest.
const longestMargin = 3 * time.Minute

// peerConfig is an IKE configuration, in the words of swanctl.conf.
type peerConfig struct {
	Version     int                    `vici:"version"`
	Local       []string               `vici:"local_addrs"`
	Remote      []string               `vici:"remote_addrs"`
	Proposals   []string               `vici:"proposals"`
	Aggressive  bool                   `vici:"aggressive"`
	MOBIKE      bool                   `vici:"mobike"`
	Unique      string                 `vici:"unique"`
	DPDDelay    int                    `vici:"dpd_delay"`
	DPDTimeout  int                    `vici:"dpd_timeout"`
	RekeyTime   int                    `vici:"rekey_time"`
	OverTime    int                    `vici:"over_time"`
	RandomTime  int                    `vici:"rand_time"`
	LocalRound  authRound              `vici:"local"`
	RemoteRound authRound              `vici:"remote"`
	Children    map[string]childConfig `vici:"children"`
}

type authRound struct {
	Auth string `vici:"auth"`
	ID   string `vici:"id"`
}

type childConfig struct {
	Local       []string `vici:"local_ts"`
	Remote      []string `vici:"remote_ts"`
	ESP         []string `vici:"esp_proposals"`
	AH          []string `vici:"ah_proposals"`
	Mode        string   `vici:"mode"`
	LifeTime    int      `vici:"life_time"`
	RekeyTime   int      `vici:"rekey_time"`
	RandomTime  int      `vici:"rand_time"`
	StartAction string   `vici:"start_action"`
	DPDAction   string   `vici:"dpd_action"`
}

// peer serves all connections that agree in their IKE settings. As a responder, charon looks for a child only in the
// first configuration that fits the peer.
type peer struct {
	config peerConfig
	key    neutron.PreSharedKey
}

// configuration is all that a charon should hold.
type configuration struct {
	peers       map[string]*peer
	connections map[neutron.ID]neutron.SiteConnection
}

// configure gives no peer to a connection whose peer's address is not known yet. The salt keeps a name, which charon
// logs, from telling anything about the key.
func (s Settings) configure(connections []neutron.SiteConnection, salt []byte) configuration {
	all := configuration{map[string]*peer{}, map[neutron.ID]neutron.SiteConnection{}}
	digest := func(text string) string {
		mac := hmac.New(sha256.New, salt)
		mac.Write([]byte(text))
		return fmt.Sprintf("%.6x", mac.Sum(nil))
	}
	for _, connection := range connections {
		all.connections[connection.ID] = connection
		if !connection.PeerAddress.IsValid() {
			continue
		}
		config := s.peerConfig(connection)
		name := ownPrefix + digest(fmt.Sprint(config, connection.Key.Reveal()))
		if all.peers[name] == nil {
			config.Children = map[string]childConfig{}
			all.peers[name] = &peer{config, connection.Key}
		}
		for _, child := range s.childConfigs(connection) {
			all.peers[name].config.Children[string(connection.ID)+"_"+digest(fmt.Sprint(name, child))] = child
		}
	}
	return all
}

// connectionOf reads a child's name. The stock agent's is the id alone.
func connectionOf(child string) (id neutron.ID, own bool) {
	text, _, own := strings.Cut(child, "_")
	id, _ = neutron.ParseID(text)
	return id, own
}

// awaitsAddress reports whether a child is of a connection that is to stay as it is for now.
func (c configuration) awaitsAddress(child string) bool {
	id, _ := connectionOf(child)
	connection, wanted := c.connections[id]
	return wanted && !connection.PeerAddress.IsValid()
}

func (c configuration) hasChild(name string) bool {
	for _, peer := range c.peers {
		if _, found := peer.config.Children[name]; found {
			return true
		}
	}
	return false
}

func seconds(duration time.Duration) int { return int(duration / time.Second) }

func margin(lifetime time.Duration) time.Duration {
	return min(lifetime/6, longestMargin).Truncate(time.Second)
}

func (s Settings) peerConfig(c neutron.SiteConnection) peerConfig {
	margin := margin(c.IKE.Lifetime)
	config := peerConfig{
		Version: c.IKE.Version, Local: []string{c.LocalAddress.String()}, Remote: []string{c.PeerAddress.String()},
		Proposals: s.proposals(ikeProposal(c.IKE)), Aggressive: c.IKE.Aggressive && c.IKE.Version == 1, Unique: "replace",
		RekeyTime: seconds(c.IKE.Lifetime - margin), OverTime: seconds(margin), RandomTime: seconds(margin),
		LocalRound: authRound{"psk", identity(c.LocalID)}, RemoteRound: authRound{"psk", identity(c.PeerID)},
	}
	if c.DPD.Action != neutron.DPDDisabled {
		config.DPDDelay = seconds(c.DPD.Interval)
		config.DPDTimeout = seconds(c.DPD.Timeout)
	}
	return config
}

func mode(policy neutron.IPsecPolicy) string {
	if policy.Transport {
		return "transport"
	}
	return "tunnel"
}

// restarts reports whether this end brings a lost tunnel back without waiting for traffic.
func restarts(c neutron.SiteConnection) bool {
	return !c.ResponseOnly && c.DPD.Action == neutron.DPDRestart
}

// childConfigs has a child for each pair of subnets with IKEv1, which knows no lists of them.
func (s Settings) childConfigs(c neutron.SiteConnection) (children []childConfig) {
	margin := margin(c.IPsec.Lifetime)
	child := childConfig{
		Local: texts(c.LocalCIDRs), Remote: texts(c.PeerCIDRs), Mode: mode(c.IPsec), StartAction: "trap", DPDAction: "clear",
		LifeTime: seconds(c.IPsec.Lifetime), RekeyTime: seconds(c.IPsec.Lifetime - margin), RandomTime: seconds(margin),
	}
	if c.IPsec.AH {
		child.AH = s.proposals(childProposal(c.IPsec))
	} else {
		child.ESP = s.proposals(childProposal(c.IPsec))
	}
	if c.ResponseOnly {
		child.StartAction = "none"
	}
	if restarts(c) {
		child.DPDAction = "restart"
	}
	if c.IKE.Version == 2 {
		return []childConfig{child}
	}
	for _, local := range texts(c.LocalCIDRs) {
		for _, remote := range texts(c.PeerCIDRs) {
			child.Local, child.Remote = []string{local}, []string{remote}
			children = append(children, child)
		}
	}
	return children
}

func texts(prefixes []netip.Prefix) (all []string) {
	for _, prefix := range prefixes {
		all = append(all, prefix.String())
	}
	return all
}
