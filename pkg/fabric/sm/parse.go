package sm

import (
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

const (
	maxFileLen   = 16 << 20
	maxQuotedLen = 60
	entryExample = "storage=0x0010, ipoib : ALL=full;"
)

var lineEnds = strings.NewReplacer("\r\n", "\n", "\r", "\n")

// ParsePartitions reads a file in the syntax of OpenSM's partitions.conf. It is
// more lenient about layout, and it refuses the mistakes that OpenSM skips with
// a line in its log. As there, a file without entries is the same as none.
func ParsePartitions(r io.Reader) (*Partitions, error) {
	content, err := io.ReadAll(io.LimitReader(r, maxFileLen+1))
	if err != nil {
		return nil, fmt.Errorf("read partitions: %w", err)
	}
	if len(content) > maxFileLen {
		return nil, fmt.Errorf("the file is larger than %d MiB: check that it is a partitions.conf", maxFileLen>>20)
	}
	p := parser{Partitions: newPartitions(ib.DefaultPKey.Limited()), byName: map[string]ib.PKey{"Default": ib.DefaultPKey}}
	for line := range strings.Lines(lineEnds.Replace(strings.TrimPrefix(string(content), "\ufeff"))) {
		p.line++
		line, _, _ = strings.Cut(line, "#")
		if err := p.readLine(line); err != nil {
			return nil, err
		}
	}
	if err := p.endEntry(); err != nil {
		return nil, err
	}
	if p.entries == 0 {
		return DefaultPartitions(), nil
	}
	if err := p.checkTablesFit(); err != nil {
		return nil, err
	}
	return p.Partitions, nil
}

type parser struct {
	*Partitions
	line    int
	entries int
	entry   *entry // nil between entries
	// byName and lastGenerated serve the entries that omit their P_Key.
	byName        map[string]ib.PKey
	lastGenerated ib.PKey
}

// An entry is one "definition : members ;".
type entry struct {
	line       int
	title      string
	pkey       ib.PKey
	flags      groupFlags
	ipoib      bool
	fullMember bool
	index0     int
	partition  *partition // nil before the colon
}

func mistake(line int, text string, err error) error {
	return fmt.Errorf("line %d: %.*q: %w", line, maxQuotedLen, text, err)
}

func (p *parser) readLine(line string) error {
	for {
		text, rest, ended := strings.Cut(line, ";")
		if err := p.readPart(text); err != nil || !ended {
			return err
		}
		if err := p.endEntry(); err != nil {
			return err
		}
		line = rest
	}
}

// readPart reads as much of an entry as is on one line.
func (p *parser) readPart(text string) error {
	if strings.TrimSpace(text) == "" {
		return nil
	}
	if p.entry != nil && p.entry.partition != nil {
		return p.readMembers(text)
	}
	definition, members, hasColon := strings.Cut(text, ":")
	for item := range strings.SplitSeq(definition, ",") {
		read := p.readFlag
		if p.entry == nil {
			read = p.beginEntry
		}
		if err := read(strings.TrimSpace(item)); err != nil {
			return mistake(p.line, strings.TrimSpace(item), err)
		}
	}
	if !hasColon {
		return nil
	}
	if err := p.define(); err != nil {
		return mistake(p.entry.line, p.entry.title, err)
	}
	return p.readMembers(members)
}

func (p *parser) endEntry() error {
	if p.entry != nil && p.entry.partition == nil {
		return mistake(p.entry.line, p.entry.title, errors.New("the entry has no colon before its members: write it like "+entryExample))
	}
	p.entry = nil
	return nil
}

func (p *parser) beginEntry(title string) error {
	p.entries++
	p.entry = &entry{line: p.line, title: title, flags: defaultGroupFlags}
	name, key, hasKey := cutValue(title)
	if !hasKey && name != "" && name[0] >= '0' && name[0] <= '9' {
		name, key, hasKey = "", name, true
	}
	if hasKey {
		value, isNumber := parseNumber(key)
		if !isNumber || value > 0xffff {
			return errors.New("the P_Key must be a number up to 0xffff, followed by a comma or a colon, as in " + entryExample)
		}
		p.entry.pkey = ib.PKey(value)
	}
	if !p.entry.pkey.IsValid() {
		p.entry.pkey = p.byName[name]
	}
	for !p.entry.pkey.IsValid() {
		if p.lastGenerated++; p.lastGenerated >= ib.DefaultPKey.Limited() {
			return errors.New("no P_Key is left to give it: remove some partitions")
		}
		if p.byPKey[p.lastGenerated.Full()] == nil {
			p.entry.pkey = p.lastGenerated
		}
	}
	p.entry.pkey = p.entry.pkey.Full()
	if name != "" && p.byName[name] == 0 && p.byPKey[p.entry.pkey] == nil {
		p.byName[name] = p.entry.pkey
	}
	return nil
}

func (p *parser) readFlag(item string) (err error) {
	name, value, hasValue := cutValue(item)
	switch {
	case item == "":
	case abbreviates(name, "ipoib") && !hasValue:
		p.entry.ipoib = true
	case abbreviates(name, "defmember"):
		p.entry.fullMember, err = parseMembership(value)
	case item == "indx0":
		p.entry.index0 = p.entries
	default:
		if err = p.entry.flags.set(name, value); errors.Is(err, errUnknownFlag) {
			err = fmt.Errorf("%w, ipoib, indx0 or defmember=, with commas between them and a colon before the members", err)
		}
	}
	return err
}

// define acts on the colon. Entries with one P_Key add up.
func (p *parser) define() error {
	e := p.entry
	e.partition = p.partition(e.pkey)
	e.partition.sl = e.flags.sl
	if !e.ipoib {
		return nil
	}
	return p.addGroup(e.flags.broadcastGroup(e.pkey))
}

func (p *parser) readMembers(text string) error {
	for text != "" {
		item, rest, _ := strings.Cut(text, ",")
		name, value, _ := cutValue(item)
		var err error
		if name == "mgid" {
			item, err = text, p.readGroup(value, rest)
			rest = ""
		} else {
			err = p.readMember(item)
		}
		if err != nil {
			return mistake(p.line, strings.TrimSpace(item), err)
		}
		text = rest
	}
	return nil
}

func (p *parser) readMember(item string) error {
	name, kind, hasKind := cutValue(item)
	if name == "" && !hasKind {
		return nil
	}
	// A later mention of a port overrides an earlier one.
	part := p.entry.partition
	var admit func(membership)
	switch guid, isNumber := parseNumber(name); {
	case isNumber && guid != 0:
		admit = func(member membership) { part.named[ib.GUID(guid)] = member }
	case abbreviates(name, "ALL_CAS"):
		part.hasSwitch = part.hasSwitch || abbreviates(name, "ALL")
		admit = func(member membership) { part.everyone, part.named = member, map[ib.GUID]membership{} }
	case abbreviates(name, "ALL_SWITCHES"), abbreviates(name, "SELF"):
		admit = func(membership) { part.hasSwitch = true }
	case abbreviates(name, "ALL_ROUTERS"), abbreviates(name, "NONE"):
		admit = func(membership) {}
	default:
		return fmt.Errorf("not a port: write a GUID such as 0x100001, ALL, ALL_CAS, ALL_SWITCHES, ALL_ROUTERS or SELF, with commas between them, and end the entry of line %d with a semicolon", p.entry.line)
	}
	full := p.entry.fullMember
	if hasKind {
		var err error
		if full, err = parseMembership(kind); err != nil {
			return err
		}
	}
	member := membership{pkey: part.pkey, index0: p.entry.index0}
	if !full {
		member.pkey = part.pkey.Limited()
	}
	admit(member)
	return nil
}

// parseMembership takes "both" for full, as OpenSM does without allow_both_pkeys.
func parseMembership(text string) (full bool, err error) {
	full = abbreviates(text, "full") || abbreviates(text, "both")
	if !full && !abbreviates(text, "limited") {
		return false, errors.New("membership must be full, limited or both, in lower case and with a comma before the next item")
	}
	return full, nil
}

func cutValue(item string) (name, value string, hasValue bool) {
	name, value, hasValue = strings.Cut(item, "=")
	return strings.TrimSpace(name), strings.TrimSpace(value), hasValue
}

func abbreviates(text, word string) bool { return text != "" && strings.HasPrefix(word, text) }

// parseNumber reads C's notations, not Go's further ones.
func parseNumber(text string) (value uint64, ok bool) {
	value, err := strconv.ParseUint(text, 0, 64)
	lower := strings.ToLower(text)
	return value, err == nil && !strings.ContainsAny(lower, "_o") && !strings.HasPrefix(lower, "0b")
}
