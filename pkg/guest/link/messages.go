package link

import (
	"log/slog"
	"net/netip"

	"netagent/pkg/guest"
	"netagent/pkg/guest/metadata"
	"netagent/pkg/guest/socket"
	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
)

// Command is the argument with which netagent is the guest-services process.
const Command = "guest-services"

// The descriptors that the process starts with. Its log goes to standard error, in JSON lines.
const (
	// ListenerFD is the Unix socket to which later agents connect.
	ListenerFD = 3 + iota
	// AgentFD is the link to the agent that starts it.
	AgentFD
	// InotifyFD shows the Signs.
	InotifyFD
)

// An agent makes these calls to a process that another build may have started, so they must stay compatible.
const (
	// Sockets lists the endpoints, from a place in their order on. The answer is empty at the end. It attaches the agent.
	Sockets Call[int, Held] = "sockets"
	// Stop answers once the process no longer reads the endpoint's sockets.
	Stop Call[Stopping, None] = "stop"
	// Exit has the process end when the requests under way are answered.
	Exit Call[None, None] = "exit"
	// Release ends the process at once, and answers true when the ports are free. It answers false to leave the process
	// to an agent that is attached.
	Release Call[None, bool] = "release"
)

// The other calls of the agent.
const (
	// Configure comes first.
	Configure Call[Configuration, Sandbox] = "configure"
	// SetLogLevel replaces the configuration's.
	SetLogLevel Call[slog.Level, None] = "set-log-level"
	// Start serves an endpoint on new sockets.
	Start Call[Starting, None] = "start"
	// Update answers once every request is answered the new way.
	Update        Call[Change, None]                     = "update"
	ReleaseMemory Call[None, None]                       = "release-memory"
	Report        Call[None, map[guest.Service]Counters] = "report"
	Explain       Call[Client, Explanation]              = "explain"
)

// The calls of the process. After an upgrade, the old one makes them for the requests that it still has.
const (
	// AskMetadata answers with a stream. On it come one byte, once the guest's port is looked up, and an HTTP response.
	AskMetadata     Call[metadata.Request, Files] = "ask-metadata"
	HostResolvers   Call[None, []netip.AddrPort]  = "host-resolvers"
	AskHostResolver Call[Query, []byte]           = "ask-host-resolver"
	Spares          Call[SparesWanted, Files]     = "spares"
	Delegated       Call[DelegatedPrefix, None]   = "delegated"
	// FoundHolders answers whether that was news.
	FoundHolders Call[Holders, bool] = "found-holders"
	// Claimed tells what the clients of a network with a dynamic pool have asked.
	Claimed Call[Claims, None] = "claimed"
	// Logged answers once the packets are dealt with. After an error they are offered again.
	Logged Call[LoggedPackets, None] = "logged"
)

// The response to AskMetadata has the metadata.Result, and the Content-Length for the guest, in these headers.
const ResultHeader, LengthHeader = "Netagent-Result", "Netagent-Length"

// Held is some of a process's endpoints. The descriptors are in the order of their bindings.
type Held struct {
	Files
	Endpoints []HeldEndpoint `json:"endpoints"`
}

// HeldEndpoint is what an endpoint's sockets claim to be.
type HeldEndpoint struct {
	guest.Key
	Bindings []socket.Binding `json:"bindings"`
}

// Ending is a way for an endpoint to end.
type Ending string

// The endings.
const (
	// Close cuts the requests under way.
	Close Ending = "close"
	// Finish still answers them.
	Finish Ending = "finish"
	// Withdraw first tells the guests that their router has gone, or gives delegated prefixes back.
	Withdraw Ending = "withdraw"
)

// Stopping is the question of Stop.
type Stopping struct {
	guest.Key
	Ending Ending `json:"ending"`
}

// Sign is a file whose change, while no agent is attached, means that another program needs the ports.
type Sign struct {
	// Watch is inotify's number for the file's folder.
	Watch int32
	Name  string
	// Foreign marks a file that the agent never changes. Its change counts also shortly before that agent's end.
	Foreign bool `json:",omitzero"`
}

// Configuration is the question of Configure.
type Configuration struct {
	guest.Settings
	LogLevel      slog.Level
	HostResolvers []netip.AddrPort
}

// Sandbox is the answer of Configure.
type Sandbox struct{ Landlock bool }

// Change is the question of Update.
type Change struct {
	guest.Endpoint
	// Ports are all of a network's, unless Patch is set. Then they are those that have changed, and Removed those that
	// have gone.
	Ports   []*neutron.Port `json:",omitzero"`
	Removed []neutron.ID    `json:",omitzero"`
	Patch   bool            `json:",omitzero"`
	// Without Signs, the endpoint ends when the agent does, since nothing would tell when to make way.
	Signs []Sign `json:",omitzero"`
}

// Starting is the question of Start. The descriptors are in the order of their bindings.
type Starting struct {
	Change
	Files
	Bindings []socket.Binding
}

// Counters are those of one service.
type Counters struct {
	Outcomes  []inspect.Outcome
	Overloads []inspect.Overload
}

// Client is a MAC at a DHCP endpoint.
type Client struct {
	guest.Key
	MAC neutron.MAC
}

// Explanation tells what a Client last asked and got, and what it would get now.
type Explanation struct {
	Heard    bool
	Findings []inspect.Finding
}

// Query is a DNS message for one of the host's resolvers.
type Query struct {
	Transport socket.Kind
	Server    netip.AddrPort
	Message   []byte
}

// SparesWanted asks for sockets in the namespace of a network's endpoint.
type SparesWanted struct {
	guest.Key
	socket.Spare
	Count int
}

// DelegatedPrefix is a subnet's new /64, or the zero prefix when it is lost.
type DelegatedPrefix struct {
	guest.Key
	Subnet neutron.ID
	Prefix netip.Prefix
}

// Claims is the question of Claimed.
type Claims struct {
	guest.Key
	Claims []guest.Claim
}

// LoggedPackets are what one namespace's firewall has logged, oldest first.
type LoggedPackets struct {
	guest.Key
	Packets []guest.LoggedPacket
}

// Holders are the MACs that answered for a shared address, or the one that announced it.
type Holders struct {
	guest.Key
	Address netip.Addr
	MACs    []neutron.MAC
}
