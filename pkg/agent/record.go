package agent

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/sirupsen/logrus"

	"github.com/ib-cni/ib-cni/pkg/api"
	"github.com/ib-cni/ib-cni/pkg/partition"
)

const (
	// recordFormat rises only when an older agent would misread a record.
	recordFormat  = 1
	partialSuffix = ".partial"
	bootIDFile    = "/proc/sys/kernel/random/boot_id"
)

// A record is all that the next agent needs to adopt an attachment. It is written
// before ADD is answered and removed after the link, so a link without a record is
// one that no runtime knows of.
type record struct {
	Format int    `json:"format"`
	BootID string `json:"bootID"`

	Key       api.Key              `json:"key"`
	Pod       api.Pod              `json:"pod,omitzero"`
	Network   *api.Network         `json:"network"`
	Partition partition.Key        `json:"partition"`
	Link      partition.Attachment `json:"link"`
	Router    partition.Router     `json:"router,omitzero"`
	Addresses []api.Address        `json:"addresses,omitempty"`
	Routes    []api.Route          `json:"routes,omitempty"`
}

// records is the directory of records. Nothing is flushed to disk: attachments die
// with the machine, and the boot ID tells their records apart afterwards.
type records struct {
	runDir string
	bootID string
	log    logrus.FieldLogger
}

func openRecords(runDir string, log logrus.FieldLogger) (*records, error) {
	bootID, err := os.ReadFile(bootIDFile)
	if err != nil {
		return nil, err
	}
	return &records{runDir, strings.TrimSpace(string(bootID)), log}, os.MkdirAll(api.RecordDir(runDir), 0o700)
}

func (r *records) write(record record) error {
	return r.writeAt(record.Key.ID().File(r.runDir, api.RecordSuffix), record)
}

func (r *records) writeAt(path string, record record) error {
	record.Format, record.BootID = recordFormat, r.bootID
	text, err := json.Marshal(record)
	if err != nil {
		return err
	}
	partial := strings.TrimSuffix(path, api.RecordSuffix) + partialSuffix
	if err = os.WriteFile(partial, text, 0o600); err == nil {
		err = os.Rename(partial, path)
	}
	if err != nil {
		return errors.Join(fmt.Errorf("record the attachment: %w", err), removeFile(partial))
	}
	return nil
}

func (r *records) remove(id api.ID) error {
	return errors.Join(removeFile(id.File(r.runDir, api.RecordSuffix)), removeFile(id.File(r.runDir, api.TombstoneSuffix)))
}

// load returns the records of live attachments and removes every other file,
// tombstones included.
func (r *records) load() (live []record, err error) {
	entries, err := os.ReadDir(api.RecordDir(r.runDir))
	if err != nil {
		return nil, err
	}
	for _, entry := range entries {
		path := filepath.Join(api.RecordDir(r.runDir), entry.Name())
		if filepath.Ext(path) == api.RecordSuffix {
			text, err := os.ReadFile(path)
			if errors.Is(err, os.ErrNotExist) { // it has just become a tombstone
				path = strings.TrimSuffix(path, api.RecordSuffix) + api.TombstoneSuffix
			} else if err != nil {
				return nil, err
			} else if record, err := r.parse(text); err == nil {
				live = append(live, record)
				continue
			} else if errors.Is(err, errNewerFormat) {
				return nil, fmt.Errorf("%s: %w", path, err)
			} else {
				r.log.WithError(err).WithField("file", path).Warn("Dropping a record")
			}
		}
		if err := removeFile(path); err != nil {
			return nil, err
		}
	}
	return live, nil
}

var errNewerFormat = errors.New("a newer ib-agent wrote this record: run that release, or delete its pods first")

func (r *records) parse(text []byte) (record record, err error) {
	// A field of another type does not stop the others from being decoded.
	err = json.Unmarshal(text, &record)
	switch {
	case record.BootID == r.bootID && record.Format > recordFormat:
		return record, errNewerFormat
	case err != nil:
		return record, err
	case record.BootID != r.bootID:
		return record, errors.New("it is from before the last reboot")
	case record.Network == nil || record.Link.Link == "" && !record.isAnchor() || !record.Partition.PKey.IsValid():
		return record, errors.New("it is incomplete")
	}
	return record, nil
}
