package subnet

import (
	"context"
	"errors"
	"fmt"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"golang.org/x/sync/singleflight"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

const (
	maxPaths = 16384
	// pathAge bounds the life of a path whose far end moved, which raises no event here.
	pathAge = 5 * time.Minute

	pathMask = ib.PathDGID | ib.PathSGID | ib.PathTrafficClass | ib.PathNumPaths | ib.PathPKey
)

// A Path is the way to another port within a partition.
type Path struct {
	Address hermon.Address
	MTU     ib.MTU
	// PacketLifetime is 4.096 µs × 2^n.
	PacketLifetime uint8
}

type pathKey struct {
	pkey ib.PKey
	to   ib.GID
}

// A pathAnswer is a path, or the SA's word that there is none.
type pathAnswer struct {
	path    Path
	err     error
	epoch   uint64
	expires time.Time
}

type pathCache struct {
	answers *lru.Cache[pathKey, pathAnswer]
	queries singleflight.Group
}

func newPathCache() *pathCache {
	answers, _ := lru.New[pathKey, pathAnswer](maxPaths) // fails only for a size below one
	return &pathCache{answers: answers}
}

// Path returns the way to a port. If a known path is due for renewal and the SA
// cannot be asked, it is returned as it was.
func (s *Subnet) Path(ctx context.Context, pkey ib.PKey, to ib.GID) (Path, error) {
	if !pkey.IsValid() || to.IsMulticast() || to == (ib.GID{}) {
		return Path{}, fmt.Errorf("%w: a path needs a partition and a port's GID, not %s and %s", hermon.ErrInvalid, pkey, to)
	}
	if s.sa == nil {
		return directPath(s.port.Info(), to), nil
	}
	key := pathKey{pkey.Full(), to}
	old, cached := s.paths.answers.Get(key)
	if cached && s.isFresh(old) {
		return old.path, old.err
	}
	usable, patience := cached && old.err == nil, s.timing.patience
	if usable {
		patience = firstRepeat * 2 // packets are waiting, and the old path is likely right
	}

	var err error
	select {
	case result := <-s.paths.queries.DoChan(fmt.Sprint(key.pkey, key.to), func() (any, error) { return s.renewPath(key, patience) }):
		if answer, _ := result.Val.(pathAnswer); result.Err == nil {
			return answer.path, answer.err
		}
		err = result.Err
	case <-ctx.Done():
		err = ctx.Err()
	}
	if usable {
		return old.path, nil
	}
	return Path{}, fmt.Errorf("find the path to %s: %w", to, err)
}

// ForgetPath drops a path that has proved wrong.
func (s *Subnet) ForgetPath(pkey ib.PKey, to ib.GID) {
	s.paths.answers.Remove(pathKey{pkey.Full(), to})
}

func (s *Subnet) isFresh(answer pathAnswer) bool {
	return answer.epoch == s.epoch.Load() && time.Now().Before(answer.expires)
}

func (s *Subnet) renewPath(key pathKey, patience time.Duration) (pathAnswer, error) {
	for {
		if answer, cached := s.paths.answers.Peek(key); cached && s.isFresh(answer) {
			return answer, nil
		}
		epoch := s.epoch.Load()
		path, err := s.queryPath(key, patience)
		answer := pathAnswer{path: path, epoch: epoch, expires: time.Now().Add(pathAge)}
		// OpenSM calls a GID that it does not know invalid.
		if errors.Is(err, ib.StatusNoRecords) || errors.Is(err, ib.StatusInvalidGID) {
			answer.expires = time.Now().Add(s.timing.noPath)
			answer.err = fmt.Errorf("%w to %s in partition %s: that port must be up and a member, and one of the two a full member", ErrNoPath, key.to, key.pkey)
		} else if err != nil {
			return pathAnswer{}, err
		}
		s.paths.answers.Add(key, answer)
		// Whoever asks again after PathsStale shares this query, and must not get an
		// answer from before.
		if epoch == s.epoch.Load() {
			return answer, nil
		}
	}
}

func (s *Subnet) queryPath(key pathKey, patience time.Duration) (path Path, err error) {
	s.mu.Lock()
	trafficClass := s.trafficClasses[key.pkey]
	s.mu.Unlock()
	info := s.port.Info()
	question := ib.PathRecord{DGID: key.to, SGID: info.GID, TrafficClass: trafficClass, NumPaths: 1, PKey: key.pkey}
	err = s.sa.do(s.ctx, request{
		method: ib.MethodGet, attribute: ib.AttributePathRecord, mask: pathMask, record: question.Marshal(), patience: patience,
		read: func(reply ib.MAD) (err error) {
			path, err = readPath(reply.Data, key, info.NeedsGRH)
			return err
		},
	})
	return path, err
}

func readPath(record []byte, key pathKey, needsGRH bool) (Path, error) {
	r, err := ib.ParsePathRecord(record)
	if err != nil {
		return Path{}, err
	}
	if r.DGID != key.to || !r.PKey.SamePartition(key.pkey) || !isUnicast(r.DLID) || !r.MTU.IsValid() {
		return Path{}, fmt.Errorf("its path to %s is unusable: GID %s, P_Key %s, LID %#x, MTU code %d", key.to, r.DGID, r.PKey, r.DLID, r.MTU)
	}
	address := hermon.Address{DLID: r.DLID, SL: r.SL, Rate: r.Rate}
	if r.HopLimit > 0 || needsGRH {
		address.Global, address.DGID = true, r.DGID
		address.FlowLabel, address.HopLimit, address.TrafficClass = r.FlowLabel, r.HopLimit, r.TrafficClass
	}
	return Path{Address: address, MTU: r.MTU, PacketLifetime: uint8(r.Lifetime)}, nil
}
