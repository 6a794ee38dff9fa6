package top

import (
	"slices"
	"unsafe"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"golang.org/x/sys/unix"
)

// maxGuests bounds the entries of one device, so that a guest that makes up addresses hides nobody on another.
const maxGuests = 4096

// key is what the kernel counts by.
type key struct {
	// Device is a number of the meter's, since an interface index holds for one namespace only.
	Device uint64
	// Guest is an IPv6 or IPv4-mapped address. For DHCP, whose clients have none yet, it is macMark, zeros and a MAC. All
	// zeros stand for the device itself, which gets what belongs to no guest.
	Guest [16]byte
}

const macMark = 0xff

// subnetKey is a key of the trie of subnets. Bits counts those of Device too.
type subnetKey struct {
	Bits   uint32
	Device [8]byte
	Prefix [16]byte
}

const deviceBits = 64

// counts are a guest's, as the guest sees them.
type counts struct {
	SentBytes, SentPackets, ReceivedBytes, ReceivedPackets uint64
	DHCP, DNS, Metadata                                    uint64
	// Guests is how many entries a device has.
	Guests uint64
}

// The program's stack.
const (
	guestKeyAt    = -16
	keyAt         = guestKeyAt - 8
	subnetKeyAt   = keyAt - 4
	protocolAt    = -32
	destinationAt = -36 // the last four bytes of the address
	zerosAt       = -40 - int16(unsafe.Sizeof(counts{}))
)

// Offsets in struct __sk_buff, and in a frame.
const (
	lengthAt, packetTypeAt, scratchAt = 0, 4, 48

	sourceMACAt, etherTypeAt, ipAt = 6, 12, 14

	fragment4At, protocol4At, source4At, destination4At  = ipAt + 6, ipAt + 9, ipAt + 12, ipAt + 16
	protocol6At, source6At, destination6At, transport6At = ipAt + 6, ipAt + 8, ipAt + 24, ipAt + 40

	destinationPortAt, tcpFlagsAt = 2, 13
)

// The registers that calls leave alone.
const (
	frame = asm.R6
	// class is the frame's packet type or, for a request, one of the values below.
	class = asm.R7
	// entry points at the counts to add to.
	entry = asm.R8
	// transport is where TCP's or UDP's header begins.
	transport = asm.R9
)

const dhcpRequest, dnsRequest, metadataRequest = 100, 101, 102

// stub is one device's socket filter. It hands its number to the program, which takes much longer to load.
func stub(device int32, programs *ebpf.Map) asm.Instructions {
	return do(
		asm.Mov.Imm(asm.R2, device),
		asm.StoreMem(asm.R1, scratchAt, asm.R2, asm.Word),
		asm.LoadMapPtr(asm.R2, programs.FD()),
		asm.Mov.Imm(asm.R3, 0),
		asm.FnTailCall.Call(),
		asm.Mov.Imm(asm.R0, 0),
		asm.Return())
}

// program is a socket filter that counts each IP frame, and passes none on. So the kernel's verifier vouches for all
// that reads a guest's packet.
func program(byGuest, subnets *ebpf.Map) asm.Instructions {
	return slices.Concat(begin(byGuest), readIPv4(), readIPv6(), classify(), findEntry(byGuest, subnets), count())
}

// block labels its first instruction.
func block(label string, parts ...asm.Instructions) asm.Instructions {
	whole := slices.Concat(parts...)
	whole[0] = whole[0].WithSymbol(label)
	return whole
}

func do(instructions ...asm.Instruction) asm.Instructions { return instructions }

func stackAddress(into asm.Register, offset int16) asm.Instructions {
	return do(asm.Mov.Reg(into, asm.RFP), asm.Add.Imm(into, int32(offset)))
}

func zero(from, to int16) asm.Instructions {
	instructions := do(asm.Mov.Imm(asm.R1, 0))
	for offset := from; offset < to; offset += 8 {
		instructions = append(instructions, asm.StoreMem(asm.RFP, offset, asm.R1, asm.DWord))
	}
	return instructions
}

// lookUp leaves the value's address, or zero, in R0.
func lookUp(in *ebpf.Map, at int16) asm.Instructions {
	return slices.Concat(do(asm.LoadMapPtr(asm.R1, in.FD())), stackAddress(asm.R2, at), do(asm.FnMapLookupElem.Call()))
}

// loadGuest copies bytes of the frame, from the offset in R2, to the end of the key.
func loadGuest(length int16) asm.Instructions {
	return slices.Concat(stackAddress(asm.R3, -length), do(
		asm.Mov.Reg(asm.R1, frame), asm.Mov.Imm(asm.R4, int32(length)), asm.FnSkbLoadBytes.Call(), asm.JNE.Imm(asm.R0, 0, "end")))
}

// loadAddress takes the source of what the device receives, and the destination of what it sends. The latter is no request.
func loadAddress(label string, source, destination int32, length int16) asm.Instructions {
	return slices.Concat(
		do(asm.Mov.Imm(asm.R2, source), asm.JNE.Imm(class, unix.PACKET_OUTGOING, label), asm.Mov.Imm(asm.R2, destination)),
		block(label, loadGuest(length)),
		do(asm.JEq.Imm(class, unix.PACKET_OUTGOING, "by address")))
}

func keep(offset int32, size asm.Size, at int16) asm.Instructions {
	return do(asm.LoadAbs(offset, size), asm.StoreMem(asm.RFP, at, asm.R0, asm.Word))
}

// add adds a register to a field of entry.
func add(field uintptr, amount asm.Register) asm.Instructions {
	return do(asm.AddAtomic.Mem(entry, amount, asm.DWord, int16(field)))
}

func begin(byGuest *ebpf.Map) asm.Instructions {
	return slices.Concat(
		do(
			asm.Mov.Reg(frame, asm.R1),
			asm.LoadMem(asm.R0, frame, scratchAt, asm.Word),
			asm.StoreMem(asm.RFP, keyAt, asm.R0, asm.DWord),
			asm.StoreImm(asm.RFP, subnetKeyAt, deviceBits+128, asm.Word),
		),
		zero(guestKeyAt, 0),
		lookUp(byGuest, keyAt),
		do(
			asm.JEq.Imm(asm.R0, 0, "end"),
			asm.Mov.Reg(entry, asm.R0),
			asm.LoadMem(class, frame, packetTypeAt, asm.Word),
			asm.JEq.Imm(class, unix.PACKET_OTHERHOST, "end"),
			asm.LoadAbs(etherTypeAt, asm.Half),
			asm.JEq.Imm(asm.R0, unix.ETH_P_IPV6, "ipv6"),
			asm.JNE.Imm(asm.R0, unix.ETH_P_IP, "end"),
		))
}

func readIPv4() asm.Instructions {
	const mappedAt, fragmentOffset, headerWords = guestKeyAt + 10, 0x1fff, 0xf
	return slices.Concat(
		do(asm.StoreImm(asm.RFP, mappedAt, 0xffff, asm.Half)),
		loadAddress("address4", source4At, destination4At, 4),
		do(asm.LoadAbs(fragment4At, asm.Half), asm.JSet.Imm(asm.R0, fragmentOffset, "by address")),
		keep(protocol4At, asm.Byte, protocolAt),
		keep(destination4At, asm.Word, destinationAt),
		do(
			asm.LoadAbs(ipAt, asm.Byte),
			asm.And.Imm(asm.R0, headerWords),
			asm.Mul.Imm(asm.R0, 4),
			asm.Add.Imm(asm.R0, ipAt),
			asm.Mov.Reg(transport, asm.R0),
			asm.Ja.Label("classify"),
		))
}

func readIPv6() asm.Instructions {
	return block("ipv6",
		loadAddress("address6", source6At, destination6At, 16),
		keep(protocol6At, asm.Byte, protocolAt),
		keep(destination6At+12, asm.Word, destinationAt),
		do(asm.Mov.Imm(transport, transport6At)))
}

// classify counts a TCP connection as one request, which for metadata it is.
func classify() asm.Instructions {
	const syn, ack = 0x02, 0x10
	const dnsPort, httpPort, dhcp4Port, dhcp6Port = 53, 80, 67, 547
	// Both of metadata's addresses end in a9fe:a9fe.
	const metadataEnd = 0xa9fea9fe - 1<<32
	return slices.Concat(
		block("classify", do(
			asm.LoadMem(asm.R0, asm.RFP, protocolAt, asm.Word),
			asm.JEq.Imm(asm.R0, unix.IPPROTO_UDP, "udp"),
			asm.JNE.Imm(asm.R0, unix.IPPROTO_TCP, "by address"),
			asm.LoadInd(asm.R0, transport, tcpFlagsAt, asm.Byte),
			asm.And.Imm(asm.R0, syn|ack),
			asm.JNE.Imm(asm.R0, syn, "by address"),
			asm.LoadInd(asm.R0, transport, destinationPortAt, asm.Half),
			asm.JEq.Imm(asm.R0, dnsPort, "dns"),
			asm.JNE.Imm(asm.R0, httpPort, "by address"),
			asm.LoadMem(asm.R0, asm.RFP, destinationAt, asm.Word),
			asm.Xor.Imm32(asm.R0, metadataEnd),
			asm.JNE.Imm(asm.R0, 0, "by address"),
			asm.Mov.Imm(class, metadataRequest),
			asm.Ja.Label("by address"),
		)),
		block("udp", do(
			asm.LoadInd(asm.R0, transport, destinationPortAt, asm.Half),
			asm.JEq.Imm(asm.R0, dnsPort, "dns"),
			asm.JEq.Imm(asm.R0, dhcp4Port, "dhcp"),
			asm.JNE.Imm(asm.R0, dhcp6Port, "by address"),
		)),
		block("dhcp",
			zero(guestKeyAt, 0),
			do(asm.Mov.Imm(class, dhcpRequest), asm.StoreImm(asm.RFP, guestKeyAt, macMark, asm.Byte), asm.Mov.Imm(asm.R2, sourceMACAt)),
			loadGuest(6),
			do(asm.Ja.Label("by key"))),
		block("dns", do(asm.Mov.Imm(class, dnsRequest))))
}

// findEntry leaves entry at the device's own for an address in none of its subnets, and for a guest too many.
func findEntry(byGuest, subnets *ebpf.Map) asm.Instructions {
	guests := unsafe.Offsetof(counts{}.Guests)
	return slices.Concat(
		block("by address", lookUp(subnets, subnetKeyAt), do(asm.JEq.Imm(asm.R0, 0, "count"))),
		block("by key", lookUp(byGuest, keyAt)),
		do(
			asm.JNE.Imm(asm.R0, 0, "found"),
			asm.LoadMem(asm.R1, entry, int16(guests), asm.DWord),
			asm.JGE.Imm(asm.R1, maxGuests, "count"),
			asm.Mov.Imm(asm.R1, 1),
		),
		add(guests, asm.R1),
		zero(zerosAt, zerosAt+int16(unsafe.Sizeof(counts{}))),
		stackAddress(asm.R2, keyAt),
		stackAddress(asm.R3, zerosAt),
		do(asm.LoadMapPtr(asm.R1, byGuest.FD()), asm.Mov.Imm(asm.R4, unix.BPF_NOEXIST), asm.FnMapUpdateElem.Call()),
		lookUp(byGuest, keyAt),
		do(asm.JEq.Imm(asm.R0, 0, "count")),
		block("found", do(asm.Mov.Reg(entry, asm.R0))))
}

func count() asm.Instructions {
	const length, one = asm.R1, asm.R2
	var fields counts
	return slices.Concat(
		block("count", do(asm.LoadMem(length, frame, lengthAt, asm.Word), asm.Mov.Imm(one, 1), asm.JNE.Imm(class, unix.PACKET_OUTGOING, "sent"))),
		add(unsafe.Offsetof(fields.ReceivedBytes), length),
		add(unsafe.Offsetof(fields.ReceivedPackets), one),
		do(asm.Ja.Label("end")),
		block("sent", add(unsafe.Offsetof(fields.SentBytes), length)),
		add(unsafe.Offsetof(fields.SentPackets), one),
		do(asm.JNE.Imm(class, dhcpRequest, "not dhcp")),
		add(unsafe.Offsetof(fields.DHCP), one),
		block("not dhcp", do(asm.JNE.Imm(class, dnsRequest, "not dns"))),
		add(unsafe.Offsetof(fields.DNS), one),
		block("not dns", do(asm.JNE.Imm(class, metadataRequest, "end"))),
		add(unsafe.Offsetof(fields.Metadata), one),
		block("end", do(asm.Mov.Imm(asm.R0, 0), asm.Return())))
}
