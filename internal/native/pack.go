package native

import "encoding/binary"

// Pack copies a row into one slice. Each value follows its length plus one, and a NULL is a length of 0.
func Pack(row [][]byte) []byte {
	size := 4 * len(row)
	for _, value := range row {
		size += len(value)
	}
	packed := make([]byte, 0, size)
	for _, value := range row {
		length := uint32(len(value)) + 1
		if value == nil {
			length = 0
		}
		packed = append(binary.LittleEndian.AppendUint32(packed, length), value...)
	}
	return packed
}

// Unpack appends the values of a packed row to dest.
func Unpack(dest [][]byte, packed []byte) [][]byte {
	for len(packed) > 0 {
		length := int(binary.LittleEndian.Uint32(packed)) - 1
		packed = packed[4:]
		if length < 0 {
			dest = append(dest, nil)
			continue
		}
		dest = append(dest, packed[:length:length])
		packed = packed[length:]
	}
	return dest
}
