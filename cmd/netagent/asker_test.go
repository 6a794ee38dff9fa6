package main

import (
	"encoding/binary"
	"fmt"
	"maps"
	"net"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/insomniacslk/dhcp/dhcpv4"
	"github.com/miekg/dns"

	"netagent/internal/nettest"
)

const (
	askInterval = 20 * time.Millisecond
	// A request is lost when this many rounds have followed it, which outlasts the resolver's wait for an upstream.
	roundsOfPatience = 300
)

// question is a kind of request.
type question string

const (
	discovery     question = "DISCOVER"
	renewal       question = "REQUEST"
	ownName       question = "own name"
	forwardedName question = "forwarded name"
)

type request struct {
	question question
	round    int
}

// asker is the guest web. In each round it asks each question once, and it never asks again.
type asker struct {
	dhcp, dns net.PacketConn
	// turn is held while a round is sent.
	turn sync.Mutex

	mu         sync.Mutex
	rounds     int
	unanswered map[request]bool
	// wrong holds the replies that were not the first and right answer to a request.
	wrong []string
}

// keepAsking returns once each question has been answered, and goes on until the test ends.
func (c cloud) keepAsking(t *testing.T) *asker {
	t.Helper()
	a := &asker{
		dhcp: listen(t, c.web, "udp4", fmt.Sprint(":", dhcpv4.ClientPort)), dns: listen(t, c.web, "udp4", ":0"),
		unanswered: map[request]bool{},
	}
	go receive(a.dhcp, a.hearDHCP)
	go receive(a.dns, a.hearDNS)
	go func() {
		for ticks := time.Tick(askInterval); t.Context().Err() == nil; <-ticks {
			a.turn.Lock()
			a.ask()
			a.turn.Unlock()
		}
	}()
	a.expectLoss(t, "the start", 0)
	return a
}

// ask leaves a failure to send to show as a loss.
func (a *asker) ask() {
	a.mu.Lock()
	a.rounds++
	round := a.rounds
	for _, q := range []question{discovery, renewal, ownName, forwardedName} {
		a.unanswered[request{q, round}] = true
	}
	a.mu.Unlock()

	number := uint16(round)
	_, _ = a.dhcp.WriteTo(dhcpRequest(number, dhcpv4.MessageTypeDiscover), udpAddress("255.255.255.255", dhcpv4.ServerPort))
	renewing := dhcpv4.WithClientIP(net.ParseIP(webAddress))
	_, _ = a.dhcp.WriteTo(dhcpRequest(number, dhcpv4.MessageTypeRequest, renewing), udpAddress(serverAddress, dhcpv4.ServerPort))
	// No cache has the second.
	for _, name := range []string{"web.openstacklocal.", fmt.Sprintf("n%d.example.", round)} {
		query := new(dns.Msg).SetQuestion(name, dns.TypeA)
		query.Id = number
		packet, _ := query.Pack()
		_, _ = a.dns.WriteTo(packet, udpAddress(serverAddress, 53))
	}
}

func (a *asker) hearDHCP(packet []byte, _ net.Addr) {
	reply, err := dhcpv4.FromBytes(packet)
	if err != nil {
		a.note("", 0, err.Error())
		return
	}
	var answered question
	if reply.YourIPAddr.String() == webAddress {
		answered = map[dhcpv4.MessageType]question{dhcpv4.MessageTypeOffer: discovery, dhcpv4.MessageTypeAck: renewal}[reply.MessageType()]
	}
	a.note(answered, binary.BigEndian.Uint16(reply.TransactionID[:]), reply.String())
}

func (a *asker) hearDNS(packet []byte, _ net.Addr) {
	var reply dns.Msg
	var answered question
	if reply.Unpack(packet) == nil && len(reply.Answer) == 1 {
		answered = map[string]question{webAddress: ownName, upstreamAnswer: forwardedName}[dns.Field(reply.Answer[0], 1)]
	}
	a.note(answered, reply.Id, reply.String())
}

// note takes a reply for the answer in the latest round that had its number.
func (a *asker) note(answered question, number uint16, reply string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	asked := request{answered, a.rounds - int(uint16(a.rounds)-number)}
	if !a.unanswered[asked] {
		a.wrong = append(a.wrong, reply)
	}
	delete(a.unanswered, asked)
}

// state returns the last round, and the requests that wait.
func (a *asker) state() (round int, unanswered []request) {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.rounds, slices.Collect(maps.Keys(a.unanswered))
}

// awaitRounds returns the last round, once so many more have been sent.
func (a *asker) awaitRounds(t *testing.T, count int) (round int) {
	t.Helper()
	first, _ := a.state()
	nettest.Eventually(t, "the guest goes on asking", func() bool {
		round, _ = a.state()
		return round >= first+count
	})
	return round
}

// pause returns when all is answered. No round is sent until resume is called.
func (a *asker) pause(t *testing.T) (resume func()) {
	t.Helper()
	a.turn.Lock()
	resume = sync.OnceFunc(a.turn.Unlock)
	t.Cleanup(resume)
	nettest.Eventually(t, "all is answered", func() bool {
		_, unanswered := a.state()
		return len(unanswered) == 0
	})
	return resume
}

// expectLoss accounts for the requests so far and a few more. Only those of one round may be lost, or none if that is 0.
func (a *asker) expectLoss(t *testing.T, during string, excusedRound int) {
	t.Helper()
	last := a.awaitRounds(t, 5)
	var lost []request
	nettest.Eventually(t, "the requests are answered or given up", func() bool {
		round, unanswered := a.state()
		lost = slices.DeleteFunc(unanswered, func(r request) bool { return r.round > last || r.round == excusedRound })
		return len(lost) == 0 || round > last+roundsOfPatience
	})
	a.mu.Lock()
	defer a.mu.Unlock()
	if len(lost)+len(a.wrong) > 0 {
		t.Fatalf("%s: of %d rounds, %d requests are lost: %.999s\n%d replies are wrong or doubled: %.999s",
			during, last, len(lost), fmt.Sprint(lost), len(a.wrong), fmt.Sprint(a.wrong))
	}
	waiting := len(a.unanswered)
	maps.DeleteFunc(a.unanswered, func(r request, _ bool) bool { return r.round == excusedRound })
	t.Logf("%s: %d rounds so far, and %d requests lost", during, last, waiting-len(a.unanswered))
}
