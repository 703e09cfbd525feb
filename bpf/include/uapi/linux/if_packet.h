/* bcc includes this file, and needs nothing from it. */
