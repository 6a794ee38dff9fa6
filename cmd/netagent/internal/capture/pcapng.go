package capture

import (
	"encoding/binary"
	"slices"
	"time"
)

// The blocks and options of draft-ietf-opsawg-pcapng.
const (
	sectionHeader, interfaceDescription, interfaceStatistics, enhancedPacket = 0x0a0d0d0a, 1, 5, 6

	applicationOption                = 4
	nameOption, descriptionOption    = 2, 3
	flagsOption, interfaceDropOption = 2, 5

	byteOrderMagic    = 0x1a2b3c4d
	linkTypeEthernet  = 1
	inbound, outbound = 1, 2
)

var order = binary.LittleEndian

func words(values ...uint32) (bytes []byte) {
	for _, value := range values {
		bytes = order.AppendUint32(bytes, value)
	}
	return bytes
}

func padding(length int) []byte { return make([]byte, -length&3) }

func option(code uint16, value []byte) []byte {
	return slices.Concat(order.AppendUint16(order.AppendUint16(nil, code), uint16(len(value))), value, padding(len(value)))
}

// block takes a body that ends in at least one option.
func block(kind uint32, body ...[]byte) []byte {
	const frameAndEndOfOptions = 16
	length := uint32(frameAndEndOfOptions)
	for _, part := range body {
		length += uint32(len(part))
	}
	whole := append(make([]byte, 0, length), words(kind, length)...)
	for _, part := range body {
		whole = append(whole, part...)
	}
	return append(whole, words(0, length)...)
}

func timestamp(at time.Time) []byte {
	microseconds := at.UnixMicro()
	return words(uint32(microseconds>>32), uint32(microseconds))
}

func headerBlocks(points []Point, snapLength uint32) []byte {
	const version1, unknownLength = 1, 1<<32 - 1
	blocks := block(sectionHeader, words(byteOrderMagic, version1, unknownLength, unknownLength), option(applicationOption, []byte("netagent")))
	for _, point := range points {
		blocks = append(blocks, block(interfaceDescription, words(linkTypeEthernet, snapLength),
			option(nameOption, []byte(point.Device)), option(descriptionOption, []byte(point.Device+" in "+point.Namespace)))...)
	}
	return blocks
}

func packetBlock(point int, f frame) []byte {
	direction := uint32(inbound)
	if f.sent {
		direction = outbound
	}
	return block(enhancedPacket, words(uint32(point)), timestamp(f.at), words(uint32(len(f.bytes)), uint32(f.length)),
		f.bytes, padding(len(f.bytes)), option(flagsOption, words(direction)))
}

func statisticsBlock(point int, at time.Time, dropped uint64) []byte {
	return block(interfaceStatistics, words(uint32(point)), timestamp(at), option(interfaceDropOption, order.AppendUint64(nil, dropped)))
}
